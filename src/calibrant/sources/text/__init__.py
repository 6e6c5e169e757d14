"""Text classifiers from Hugging Face."""

"""Getting logits, labels and features from a model and its data, or from a predictions file.

Importing this package is cheap: a model's library is imported only when the model runs.
"""

from .dependencies import check, model_files, referenced_files
from .extraction import Extraction, extract

__all__ = ["Extraction", "check", "extract", "model_files", "referenced_files"]

"""What a notebook and the commands call: arrays or a file in, a finished result out."""

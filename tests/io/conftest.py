import pytest

from calibrant.adapters.files.predictions.reader import read_predictions
from calibrant.engine.config.data import DataSettings


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file, exactly as given."""

    def write(content, name="scores.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(write):
    """Read a path, or the content of a file, with these settings."""

    def read(source, **settings):
        path = write(source) if isinstance(source, str | bytes) else source
        return read_predictions(path, DataSettings(**settings))

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Make even a short text file take several batches."""
    for module in ("csv_format", "json_format"):
        monkeypatch.setattr(f"calibrant.adapters.files.tables.{module}.BLOCK", 16)

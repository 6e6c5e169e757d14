import pytest

from calibrant.config.data import DataSettings
from calibrant.io.predictions.reader import read_predictions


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
        monkeypatch.setattr(f"calibrant.io.tables.{module}.BLOCK", 16)

"""Which file a comparison fits on and which it tests on, and reading the second as the first."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....core.errors import ConfigError
from ....core.inputs.columns import best_usual_layout
from ....core.rows import Rows
from ....engine.config.data import DataSettings, option
from ....model.bundle.contract import Contract
from ..tables.numpy_format import array_names
from .production import rows_for
from .reader import Listener


class Pair(NamedTuple):
    """Where the fit rows are, and the test rows if they are apart."""

    fit: Path
    test: Path | None


def pair_files(files: Sequence[Path], tests: Sequence[Path]) -> dict[str, Pair]:
    """Each pair by its title. One file meets every test file, and several meet theirs in order."""
    if not files:
        raise ConfigError("There is no file to compare on. Give at least one.")
    if tests and len(files) not in (1, len(tests)):
        raise ConfigError(
            f"There are {len(files)} files and {len(tests)} for `test` (--test). A test file "
            "holds one model's scores, so give one for each file, in the same order."
        )
    paths = {*files, *tests}
    are_distinct = len({path.name for path in paths}) == len(paths)
    names = {path: path.name if are_distinct else str(path) for path in paths}
    if not tests:
        return {
            names[file]: Pair(_part(file, "fit") or file, _part(file, "test")) for file in files
        }
    return {
        f"{names[file]}, tested on {names[test]}": Pair(
            _part(file, "fit") or file, _part(test, "test") or test
        )
        for file, test in zip([*files] * (len(tests) // len(files)), tests, strict=True)
    }


def _part(path: Path, part: str) -> Path | None:
    """One part of an archive whose scores are in `fit_` and `test_` arrays."""
    with suppress(OSError, zipfile.BadZipFile):  # the reader says what is wrong
        is_split = set(array_names(path, "fit_")) & set(array_names(path, "test_"))
        others = [name for name in array_names(path) if not name.startswith(("fit_", "test_"))]
        if is_split and not best_usual_layout(others, None):
            return path.with_name(f"{path.name}#{part}")
    return None


def stream_test_rows(
    path: Path, fit: Rows, settings: DataSettings, tell: Listener | None = None
) -> Iterator[Rows]:
    """The test rows, with their classes and features in the order of the fit rows'."""
    if settings.label_file:
        raise ConfigError(
            f"{option('label_file')} cannot label both the fit rows and {path}. Put each one's "
            "labels beside its scores."
        )
    count = None if fit.features is None else fit.features.shape[1]
    contract = Contract(fit.schema, feature_count=count)
    return rows_for(
        contract, path, settings, needs_labels=True, tell=tell, also=["features"], keyed=True
    )

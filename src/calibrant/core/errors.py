"""Calibrant's errors and warnings, and helpers for their messages."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_MAX_CHOICES_SHOWN = 25
_collected: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


class CalibrantError(Exception):
    """An error that the user can fix. The message says what is wrong, where, and how to fix it.

    Example:
        >>> import calibrant
        >>> try:
        ...     calibrant.load("nowhere")
        ... except calibrant.CalibrantError as error:
        ...     print(error)
        nowhere does not exist. Name a folder that Calibrant saved.
    """


class InputError(CalibrantError, ValueError):
    """An array or a file holds something that cannot be used.

    Example:
        >>> import calibrant
        >>> try:
        ...     calibrant.metrics.nll([[0.9, 0.1]], [2])
        ... except calibrant.InputError as error:
        ...     print(error)
        labels hold 2 at row 0. Labels are column numbers, from 0 to 1.
    """


class RowError(InputError):
    """An error in one row. The caller that knows the row's source adds its file and line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"Row {self.row}: {self.problem}"


class ConfigError(CalibrantError, ValueError):
    """A setting is unknown, out of range or in conflict with another.

    Example:
        >>> import calibrant
        >>> try:
        ...     calibrant.make_conformal("lca")
        ... except calibrant.ConfigError as error:
        ...     print(error)
        Unknown conformal score 'lca'. Did you mean 'lac'? Choose from: lac, aps, raps, saps, auto.
    """


class MissingDependencyError(ConfigError, ModuleNotFoundError):
    """A feature needs an extra or the full install. The message gives the command to run."""


class UnsuitableError(InputError):
    """A method does not suit this data. The pipeline skips it, and gives this reason.

    Example:
        >>> import calibrant
        >>> try:
        ...     calibrant.make_calibrator("clustered").fit(*calibrant.example_scores())
        ... except calibrant.UnsuitableError as error:
        ...     print(error)
        clustered needs features (activations, SHAP values or leaves), and got none.
    """


class NotFittedError(CalibrantError, ValueError):
    """An estimator was used before `fit`.

    Example:
        >>> import calibrant
        >>> try:
        ...     calibrant.make_calibrator("temperature").predict_proba([[0.0, 1.0]])
        ... except calibrant.NotFittedError as error:
        ...     print(error)
        This temperature is not fitted yet. Call fit first.
    """


class RegistryError(CalibrantError):
    """MLflow could not be reached, or refused a request."""


class CalibrantWarning(UserWarning):
    """The result is still returned, but something about it should be checked.

    Example:
        >>> import warnings
        >>> import calibrant
        >>> logits, _ = calibrant.example_scores(20)
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", calibrant.CalibrantWarning)
        ...     rule = calibrant.Novelty().fit(logits)
        >>> print(str(caught[0].message).split(",")[0])
        A false-alarm rate of 0.01 needs 99 independent rows and has 20
    """


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    if (collected := _collected.get()) is not None:
        collected.append(message)
        return
    package = str(Path(__file__).parents[1])
    frame, depth = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, CalibrantWarning, stacklevel=depth)


def nearest_name(given: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing if none is close."""
    nearest = difflib.get_close_matches(str(given), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[object], most: int = 10) -> str:
    """Quote the first few names, and count the rest.

    >>> listed("abc", most=2)
    "'a', 'b' and 1 more"
    """
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + more


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "row"), counted(2000, "row")
    ('1 row', '2,000 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unknown_name(kind: str, given: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among the choices, with its closest match.

    >>> unknown_name("method", "smrt", ["smart", "pts"])
    "Unknown method 'smrt'. Did you mean 'smart'? Choose from: smart, pts."
    """
    names = list(choices)
    shown = ", ".join(names[:_MAX_CHOICES_SHOWN]) or "(none)"
    if len(names) > _MAX_CHOICES_SHOWN:
        shown += f" and {len(names) - _MAX_CHOICES_SHOWN} more"
    return f"Unknown {kind} {given!r}.{nearest_name(given, names)} Choose from: {shown}."


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Suppress our warnings, and fill the list with their messages when the block ends.

    It goes through `warnings`, since that is how a plugin's fit warns.
    """
    texts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CalibrantWarning)
        yield texts
    for warning in caught:
        if warning.category is not CalibrantWarning:
            warnings.warn(warning.message, stacklevel=1)
        elif str(warning.message) not in texts:
            texts.append(str(warning.message))


@contextmanager
def thread_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings alone. `warnings.catch_warnings` is not thread-safe."""
    token = _collected.set(texts := list[str]())
    try:
        yield texts
    finally:
        _collected.reset(token)


# A registered model with plugins calls this module in the installed library. Those of earlier
# releases use these names, and later ones `warn` and `thread_warnings`, so all four must stay.
caution, cautions_of_this_thread = warn, thread_warnings

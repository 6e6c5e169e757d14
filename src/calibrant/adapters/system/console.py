"""Terminal output of commands, stages and flows: results, warnings, errors and progress bars."""

import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ...core.errors import CalibrantError, CalibrantWarning
from .privacy import without_secrets

BAD_INPUT = 2
"""The exit code for an error that the user can fix. Any other failure exits with 1."""

_BAD_INPUT_ERRORS = (
    ValueError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
)

Item = TypeVar("Item")


def say(*lines: str) -> None:
    """Print some lines at once.

    Args:
        *lines: The lines, without line ends.

    Example:
        >>> from calibrant import pipeline
        >>> pipeline.say("Fitted.", "Saved.")
        Fitted.
        Saved.
    """
    print("\n".join(lines), flush=True)


def remark(line: str) -> None:
    """Print a line to stderr, apart from the command's result."""
    print(line, file=sys.stderr, flush=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show each of our warnings as one line, and bad input as one message with no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a class's name may not fit the locale
    show_default, shown = warnings.showwarning, set()

    def show(message: Any, category: type[Warning], *details: Any, **more: Any) -> None:
        if not issubclass(category, CalibrantWarning):
            show_default(message, category, *details, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            print(without_secrets(f"Warning: {message}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BrokenPipeError:
            raise
        except (CalibrantError, OSError) as error:
            print(without_secrets(f"Error: {error}"), file=sys.stderr)
            raise SystemExit(BAD_INPUT if isinstance(error, _BAD_INPUT_ERRORS) else 1) from None


def with_progress(
    items: Iterable[Item], title: str, total: int | None = None, size: Callable[[Any], int] = len
) -> Iterator[Item]:
    """Yield the items, advancing a bar by the size of each. Only a terminal shows the bar."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=total)
        for item in items:
            yield item
            bar.advance(task, size(item))

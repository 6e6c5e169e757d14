"""Adding to an error the whole command, or the settings, with which a file can be read."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

from ...config.data import DataSettings
from ...core.errors import InputError, cautions_of_this_thread
from ...core.labels import NO_LABEL
from ...core.rows import Rows
from ..tables.table import open_table
from .guessing import Guess, guesses
from .reader import stream_predictions

_MOST_TRIES = 12


@contextmanager
def advising(path: Path, settings: DataSettings, command: Sequence[str] = ()) -> Iterator[None]:
    """For work that needs a file's labelled rows. With no `command`, it is a project's data."""
    try:
        yield
    except InputError as error:
        if not (guess := _working_guess(path, settings)):
            raise
        if command:
            advice = f"try:\n  {shlex.join([*command, *_as_options(guess)])}"
        else:
            lines = (f"\n  {key}: {json.dumps(v, ensure_ascii=False)}" for key, v in guess.items())
            advice = f"add under `data` in params.yaml:{''.join(lines)}"
        raise InputError(
            f"{error}\nGoing by its values, which you should check, {advice}"
        ) from None


def _working_guess(path: Path, settings: DataSettings) -> Guess | None:
    """The first guess that reads labelled rows, without the settings that make no difference."""
    if settings.ignore_labels or _first_rows(path, settings, {}):
        return None
    with suppress(InputError):
        for guess in islice(guesses(open_table(path, settings), settings), _MOST_TRIES):
            guess = {key: v for key, v in guess.items() if getattr(settings, key) != v}
            if not (rows := _first_rows(path, settings, guess)):
                continue
            for key in list(guess):
                rest = {other: value for other, value in guess.items() if other != key}
                guess = rest if _are_alike(_first_rows(path, settings, rest), rows) else guess
            return guess
    return None


def _first_rows(path: Path, settings: DataSettings, guess: Guess) -> Rows | None:
    with suppress(InputError), cautions_of_this_thread():
        tried = DataSettings(**(settings.model_dump() | guess))
        with closing(stream_predictions(path, tried, answers_ok=True)) as batches:
            rows = next(batches)
        return rows if (rows.labels != NO_LABEL).any() else None
    return None


def _are_alike(rows: Rows | None, other: Rows) -> bool:
    if rows is None or rows.schema != other.schema or len(rows) != len(other):
        return False
    return bool((rows.logits == other.logits).all() and (rows.labels == other.labels).all())


def _as_options(guess: Guess) -> Iterator[str]:
    for key, value in guess.items():
        name, items = f"--{key.replace('_', '-')}", value if isinstance(value, list) else [value]
        if isinstance(value, dict):
            yield from (part for old, new in value.items() for part in (name, f"{old}={new}"))
            continue
        if value is True:
            yield name
            continue
        texts = ["" if item is None else str(item) for item in items]
        for text in texts if any("," in text for text in texts) else [",".join(texts)]:
            yield from [f"{name}={text}"] if text.startswith("-") else [name, text]

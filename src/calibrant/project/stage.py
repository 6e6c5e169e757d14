"""Running a function as a DVC stage."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config.loading import load_params
from ..system.console import speaking_plainly
from ..system.telemetry import switch_off_telemetry


def run_stage(function: Callable[..., None]) -> None:
    """Call `function(params, ...)` with the checked settings and the command line's arguments.

    Each argument is converted by its annotation, so paths stand in `dvc.yaml` alone.

    Args:
        function: Takes the settings, then one argument for each on the command line. Bad input ends
            it with one message and exit code 2.

    Example:
        >>> from pathlib import Path
        >>> from calibrant import pipeline
        >>> def main(params, rows: Path):
        ...     pipeline.say(f"There are {len(pipeline.read_sample(rows, params))} rows.")
        >>> pipeline.run_stage(main)  # doctest: +SKIP
    """
    parser, names = argparse.ArgumentParser(description=function.__doc__), _names_in(function)
    for argument in list(inspect.signature(function).parameters.values())[1:]:
        kind = str if argument.annotation is argument.empty else argument.annotation
        # `from __future__ import annotations` leaves each one as text.
        parser.add_argument(
            argument.name, type=eval(kind, names) if isinstance(kind, str) else kind
        )
    arguments = vars(parser.parse_args())
    switch_off_telemetry()
    with speaking_plainly():
        function(load_params(), **arguments)


def _names_in(function: Callable[..., None]) -> dict[str, Any]:
    """What its annotations may name. `Path` is often imported for the type checker alone."""
    return {"Path": Path} | getattr(inspect.unwrap(function), "__globals__", {})

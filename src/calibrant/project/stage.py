"""Running a function as a DVC stage."""

import argparse
import inspect
from collections.abc import Callable

from ..config.loading import load_params
from ..system.console import speaking_plainly
from ..system.telemetry import switch_off_telemetry


def run_stage(function: Callable[..., None]) -> None:
    """Call `function(params, ...)` with the checked settings and the command line's arguments.

    Each argument is converted by its annotation, so paths stand in `dvc.yaml` alone.
    """
    parser = argparse.ArgumentParser(description=function.__doc__)
    for argument in list(inspect.signature(function).parameters.values())[1:]:
        parser.add_argument(argument.name, type=argument.annotation)
    arguments = vars(parser.parse_args())
    switch_off_telemetry()
    with speaking_plainly():
        function(load_params(), **arguments)

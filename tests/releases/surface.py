"""The public surface as plain data: names, arguments, options and params."""

import dataclasses
import importlib
import inspect

import typer.main

import calibrant
from calibrant import cli
from calibrant.config import Params
from calibrant.model.calibrators import CALIBRATORS

PUBLIC_MODULES = (
    "calibrant",
    "calibrant.metrics",
    "calibrant.sklearn",
    "calibrant.serving",
    "calibrant.config",
    "calibrant.orchestration",
    "calibrant.pipeline",
    "calibrant.pipeline.registering",
    "calibrant.pipeline.watching",
)


def arguments(function):
    """Each argument as `name`, `name=default`, `*, name=default` or `**name`."""

    def spelt(argument):
        mark = {argument.KEYWORD_ONLY: "*, ", argument.VAR_KEYWORD: "**"}.get(argument.kind, "")
        default = "" if argument.default is argument.empty else f"={argument.default!r}"
        return mark + argument.name + default

    return [spelt(argument) for argument in inspect.signature(function).parameters.values()]


def members(kind):
    """A class's constructor, methods and other attributes, less those of other libraries."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("calibrant")]
    names = {name for base in own for name in vars(base) if not name.startswith(("_", "model_"))}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if "__init__" in vars(kind):
        names.add("__init__")
    for name in sorted(names):
        value = getattr(kind, name, None)
        yield name, arguments(value) if inspect.isroutine(value) and callable(value) else None


def surface(modules=PUBLIC_MODULES):
    """Every public name, with its arguments if it is called."""
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, place = getattr(module, name), f"{module.__name__}.{name}"
            found[place] = arguments(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found |= {f"{place}.{member}": taken for member, taken in members(value)}
    for name in CALIBRATORS:
        options = calibrant.make_calibrator(name).get_params()
        found[f"calibrator {name}"] = [f"*, {key}={value!r}" for key, value in options.items()]
    for name, command in typer.main.get_command(cli.app).commands.items():
        found |= {f"calibrant {name} {flag}": None for p in command.params for flag in p.opts}
    for section, values in Params().model_dump().items():
        keys = values.items() if isinstance(values, dict) else [("", values)]
        found[f"params {section}"] = [f"*, {key}={value!r}" for key, value in keys]
    return found

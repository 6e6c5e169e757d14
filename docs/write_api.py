"""Rewrite api.md from the public names' docstrings: python -m docs.write_api"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from enum import Enum
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from pydantic import BaseModel

PAGE = Path(__file__).with_name("api.md")
MARK = "<!-- Written from the docstrings by docs/write_api.py. -->"

MODULES = {
    "calibrant": "Fit, evaluate and monitor a bundle, or use its estimators one at a time.",
    "calibrant.metrics": "Measure probabilities and prediction sets.",
    "calibrant.sklearn": "Calibrate any scikit-learn classifier.",
    "calibrant.torch": "Calibrate a PyTorch module.",
    "calibrant.serving": "Serve the champion from your own service, and log for the monitor.",
    "calibrant.config": "Read and check a project's settings.",
    "calibrant.pipeline": "Write or change a stage in `stages/`.",
    "calibrant.pipeline.registering": "Register a bundle in MLflow, from a stage.",
    "calibrant.pipeline.watching": "Check production's rows, from a flow.",
    "calibrant.orchestration": "Run the stages under Prefect, from a flow in `flows/`.",
}
"""Each public module, and what it is for."""

_WIDTH = 100
_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)


def public_names(module: str) -> dict[str, Any]:
    """The functions and classes in a module's `__all__`, in alphabetical order."""
    imported = importlib.import_module(module)
    named = {name: getattr(imported, name) for name in sorted(imported.__all__, key=str.lower)}
    return {name: thing for name, thing in named.items() if not isinstance(thing, ModuleType)}


def sections(docstring: str) -> dict[str, str]:
    """A docstring's sections by their headings. What comes before the first is under ""."""
    opening, *rest = _HEADING.split(docstring)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries(section: str) -> dict[str, str]:
    """The description of each name in a section such as `Args`."""
    lines = re.sub(r"\n +", " ", section).splitlines()
    return {name: text for name, _, text in (line.partition(": ") for line in lines)}


def parameters(thing: Any) -> list[inspect.Parameter] | None:
    """What a caller passes. None for errors, enums and settings, which list no arguments."""
    if isinstance(thing, type) and issubclass(thing, BaseException | Enum | BaseModel):
        return None
    return [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]


class _Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without its annotation, and with a default that reads the same on every system."""
    default = parameter.default
    if isinstance(default, PurePath):
        default = _Source(f"Path({default.as_posix()!r})")
    elif repr(default) == "<factory>":
        default = _Source("...")
    return parameter.replace(annotation=parameter.empty, default=default)


def _call(name: str, thing: Any) -> str:
    return f"{name}{inspect.Signature([_bare(one) for one in parameters(thing) or ()])}"


def _declaration(module: str, name: str, thing: Any) -> str:
    if parameters(thing) is None:
        bases = ", ".join(base.__name__ for base in thing.__bases__)
        takes = "**settings" if issubclass(thing, BaseModel) else bases
        return f"class {module}.{name}({takes})"
    call = "class " * isinstance(thing, type) + _call(f"{module}.{name}", thing)
    return textwrap.fill(call, _WIDTH, subsequent_indent="    ")


def _prose(text: str) -> str:
    """Link each page of the manual that is named, and keep a bare `<name>` from being HTML."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [
        re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", part).replace("<", "&lt;") for part in parts[::2]
    ]
    return "".join(parts)


def _described(docstring: str) -> Iterator[str]:
    """A docstring as blocks of Markdown."""
    for heading, body in sections(docstring).items():
        if heading == "Example":
            yield f"```pycon\n{re.sub(r' +# doctest: .*', '', body)}\n```"
        elif heading in ("Args", "Attributes"):
            if heading == "Attributes":
                yield "Attributes:"
            yield "\n".join(f"- `{name}`: {_prose(text)}" for name, text in entries(body).items())
        elif body:
            yield f"**{heading}:** " * bool(heading) + _prose(body)


def _members(kind: type) -> dict[str, Any]:
    """The public methods and properties that Calibrant gives a class, its own first."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("calibrant.")]
    names = dict.fromkeys(name for base in own for name in vars(base) if name[0] != "_")
    return {
        name: getattr(kind, name)
        for name in names
        if _is_written_here(inspect.getattr_static(kind, name))
    }


def _is_written_here(member: Any) -> bool:
    """Scikit-learn and pydantic add members of their own, which vary with their versions."""
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    return inspect.isfunction(function) and function.__module__.startswith("calibrant.")


def _class_members(name: str, kind: type) -> Iterator[str]:
    """A table of properties, an entry for each method with sections, and a table of the rest."""
    properties, brief = [], []
    full: list[str] = []
    for key, member in _members(kind).items():
        docstring = inspect.getdoc(member) or ""
        cell = _prose(" ".join(docstring.split())).replace("|", r"\|")
        if isinstance(member, property):
            properties.append(f"| `{key}` | {cell} |")
        elif _HEADING.search(docstring):
            call = textwrap.fill(_call(key, member), _WIDTH, subsequent_indent="    ")
            full += [f"#### `{name}.{key}`", f"```py\n{call}\n```", *_described(docstring)]
        else:
            brief.append(f"| `{_call(key, member)}` | {cell} |")
    if properties:
        yield "\n".join(["| Property | Meaning |", "|---|---|", *properties])
    yield from full
    if brief:
        if full:
            yield f"#### Other methods of `{name}`"
        yield "\n".join(["| Method | Meaning |", "|---|---|", *brief])


def _link(title: str) -> str:
    anchor = re.sub(r"[^\w ]", "", title).replace(" ", "-").lower()
    return f"(#{anchor})"


def _titles(module: str, names: dict[str, Any]) -> dict[str, str]:
    """Each name's heading. Anchors ignore case, so a function named like a class is marked."""
    classes = {name.lower() for name, thing in names.items() if isinstance(thing, type)}
    return {name: f"`{module}.{name}`" + " (function)" * (name in classes) for name in names}


def _module(module: str) -> Iterator[str]:
    names = public_names(module)
    titles = _titles(module, names)
    yield from (f"## `{module}`", MODULES[module])
    if len(names) > 1:
        yield ",\n".join(f"[`{name}`]{_link(title)}" for name, title in titles.items())
    for name, thing in names.items():
        yield f"### {titles[name]}"
        if thing.__name__ != name:
            yield f"Another name for [`{thing.__name__}`]{_link(f'{module}.{thing.__name__}')}."
            continue
        yield f"```py\n{_declaration(module, name, thing)}\n```"
        yield from _described(inspect.getdoc(thing) or "")
        if isinstance(thing, type):
            yield from _class_members(name, thing)


def page() -> str:
    """The page as it should be."""
    contents = [f"| [`{module}`]{_link(module)} | {use} |" for module, use in MODULES.items()]
    blocks = [
        "# API reference",
        MARK,
        "Every public name, with the text that `help()` shows. In shapes, n counts rows, K classes "
        "and D features.",
        "\n".join(["| Module | Use it to |", "|---|---|", *contents]),
        *(block for module in MODULES for block in _module(module)),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""Which of the library's files a module's results depend on, read from its import statements."""

import ast
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import cast

LIBRARY = Path(__file__).parents[1]

_RELATIVE_IMPORT = re.compile(r"^( *)(from \.\S* import (?:\([^)]*\)|.*))", re.MULTILINE)
_FOR_TYPES_ALONE = re.compile(r"^if TYPE_CHECKING:.*\n(?:(?: .*)?\n)*", re.MULTILINE)


def modules_behind(
    files: Iterable[Path], *, deferred: bool, follow: Callable[[Path, Path], bool] | None = None
) -> list[Path]:
    """Some files of the library and all that they import from it, directly or not.

    `deferred` includes the imports inside functions. `follow(file, imported)` may pass over one.
    """
    found, waiting = set[Path](), list(files)
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            imported = _imported_by(file, deferred) if file.suffix == ".py" else ()
            waiting += [other for other in imported if follow is None or follow(file, other)]
    return sorted(found)


def packages_around(files: Iterable[Path]) -> set[Path]:
    """The `__init__.py` of each package that holds one of these files."""
    folders = {folder for file in files for folder in file.parents}
    return {folder / "__init__.py" for folder in folders if folder.is_relative_to(LIBRARY)}


@cache
def _imported_by(file: Path, deferred: bool) -> tuple[Path, ...]:
    """Parsing every file whole would take most of a pipeline that has nothing to do."""
    found, text = [], _FOR_TYPES_ALONE.sub("", file.read_text("utf-8"))
    for indent, statement in _RELATIVE_IMPORT.findall(text):
        if deferred or not indent:
            node = cast(ast.ImportFrom, ast.parse(statement).body[0])
            place = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            own = _module_at(place)
            is_package = own is not None and own.name == "__init__.py"
            found += [(is_package and _module_at(place / item.name)) or own for item in node.names]
    return tuple(filter(None, dict.fromkeys(found)))


@cache
def _module_at(place: Path) -> Path | None:
    names = _listing(place.parent)  # a file system may ignore letter case
    if f"{place.name}.py" in names:
        return place.with_name(f"{place.name}.py")
    return place / "__init__.py" if place.name in names and place.is_dir() else None


@cache
def _listing(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in folder.iterdir()) if folder.is_dir() else frozenset()

"""Which of the library's files a module's results depend on, read from its import statements."""

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

LIBRARY = Path(__file__).parents[1]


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
    found = []
    for statement in _relative_imports(ast.parse(file.read_bytes()).body, deferred):
        place = file.parents[statement.level - 1].joinpath(*(statement.module or "").split("."))
        found += [_module_at(place / item.name) or _module_at(place) for item in statement.names]
    return tuple(filter(None, found))


def _relative_imports(statements: list[ast.stmt], deferred: bool) -> Iterator[ast.ImportFrom]:
    for statement in statements:
        match statement:
            case ast.ImportFrom(level=level) if level:
                yield statement
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                pass
            case ast.FunctionDef() if not deferred:
                pass
            case _:
                for block in ("body", "orelse", "handlers", "finalbody", "cases"):
                    yield from _relative_imports(getattr(statement, block, []), deferred)


def _module_at(place: Path) -> Path | None:
    names = {path.name for path in _listing(place.parent)}  # a file system may ignore letter case
    if f"{place.name}.py" in names:
        return place.with_name(f"{place.name}.py")
    return place / "__init__.py" if place.name in names and place.is_dir() else None


@cache
def _listing(folder: Path) -> tuple[Path, ...]:
    return tuple(folder.iterdir()) if folder.is_dir() else ()

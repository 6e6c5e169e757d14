"""Rewrite the tables of settings in params.md from the schema: python -m docs.write_params"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from calibrant.config import Params

PAGE = Path(__file__).with_name("params.md")
MARK = "<!-- Written from the schema by docs/write_params.py. -->"


def _table(title: str, section: BaseModel) -> Iterator[str]:
    yield from ("", f"### {title}", "", "| Key | Default | Meaning |", "|---|---|---|")
    for key, default in section.model_dump().items():
        field = type(section).model_fields[key]
        if field.description:
            shown = json.dumps(default)
            yield f"| `{key}` | `{shown}` | {field.description} |"


def page() -> str:
    """The page as it should be."""
    params = Params()
    lines = list(_table("Top level", params))
    for name, section in params:
        if isinstance(section, BaseModel):
            lines += _table(f"`{name}`", section)
    return "\n".join([PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK, *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

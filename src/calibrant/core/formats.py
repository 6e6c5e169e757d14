"""The versions of what is stored, and the migrations from each to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .errors import InputError

Migration = Callable[[Any], Any]
"""Takes the content as one version stored it, and returns it as the next one would."""


@dataclass(frozen=True)
class StoredFormat:
    """A format whose version is one more than the number of its migrations.

    >>> counts = StoredFormat([lambda old: {"rows": old["n"]}])
    >>> counts.version, counts.upgraded({"n": 3}, 1, "counts.json")
    (2, {'rows': 3})
    """

    migrations: Sequence[Migration] = ()

    @property
    def version(self) -> int:
        """The version that is written."""
        return len(self.migrations) + 1

    def check(self, version: Any, source: object) -> None:
        """Raise unless this version can be read."""
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{source} is damaged: {version!r} is not a format version.")
        if version > self.version:
            raise InputError(
                f"{source} has format version {version}, and this Calibrant reads up to "
                f"{self.version}. Upgrade Calibrant."
            )

    def upgraded(self, content: Any, version: Any, source: object) -> Any:
        """The content as today's version holds it. What is stored stays as it is."""
        self.check(version, source)
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content

"""Finding a registered bundle by its `models:/` URI."""

import re

from ..bundle import Bundle
from ..errors import InputError
from .packaging import fetch_bundle
from .store import open_store, store_exists
from .versions import CHAMPION, Versions

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d+))")


def registered_bundle(uri: str | None, own_name: str) -> Bundle | None:
    """The bundle at a URI. With no URI, the project's champion, or None if there is none."""
    parts = _URI.fullmatch(uri or f"models:/{own_name}@{CHAMPION}")
    if parts is None:
        raise InputError(f"{uri} is neither models:/NAME@ALIAS nor models:/NAME/VERSION.")
    if store_exists():
        with open_store() as store:
            versions = Versions(store, parts["name"])
            number, alias = parts["number"], parts["alias"]
            if version := versions.get(int(number)) if number else versions.aliased(alias):
                return fetch_bundle(version.source)
    if uri:
        raise InputError(
            f"{uri} is not registered. Run this in its project, or set MLFLOW_TRACKING_URI."
        )
    return None

"""Finding a registered bundle by its `models:/` URI."""

import re

from ..bundle import Bundle
from ..config.params import Params
from ..core.errors import InputError, caution
from .packaging import fetch_bundle, plugins_tag
from .store import open_store, store_exists
from .versions import CHAMPION, Versions

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d+))")


def registered_bundle(uri: str | None, params: Params) -> Bundle | None:
    """The bundle at a URI. With no URI, the project's champion, or None if there is none."""
    parts = _URI.fullmatch(uri or f"models:/{params.registry.name}@{CHAMPION}")
    if parts is None:
        raise InputError(f"{uri} is neither models:/NAME@ALIAS nor models:/NAME/VERSION.")
    if store_exists():
        with open_store(reading=True) as store:
            versions = Versions(store, parts["name"])
            number, alias = parts["number"], parts["alias"]
            if version := versions.get(int(number)) if number else versions.aliased(alias):
                if version.tags.get("plugins", "") not in ("", plugins_tag(params.plugins)):
                    caution(
                        f"Version {version.number} was registered with other code in `plugins` "
                        "than is here, so it may answer differently. Its MLflow model has its own."
                    )
                return fetch_bundle(version.source)
    if uri:
        raise InputError(
            f"{uri} is not registered. Run this in its project, or set MLFLOW_TRACKING_URI."
        )
    return None

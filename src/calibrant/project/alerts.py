"""Telling a person who is not watching."""

import json
import urllib.request
from collections.abc import Iterable
from typing import NamedTuple

from ..config.params import Params
from ..core.errors import caution


class Alert(NamedTuple):
    """Why a run needs a person."""

    event: str
    """What the webhook calls it."""
    text: str


def post(params: Params, event: str, lines: Iterable[str]) -> None:
    """Post to `recalibrate.webhook`, if it is set."""
    if url := params.recalibrate.webhook:
        body = {"model": params.registry.name, "event": event, "text": "\n".join(lines)}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        try:
            urllib.request.urlopen(request, timeout=10).close()
        except OSError as error:
            caution(f"The alert could not be posted to recalibrate.webhook: {error}")

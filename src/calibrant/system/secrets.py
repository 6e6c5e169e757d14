"""Keeping passwords, tokens and a webhook's address out of what is printed, posted and stored."""

import os
import re
from urllib.parse import unquote

HIDDEN = "***"
WEBHOOK, TOKEN = "CALIBRANT_WEBHOOK", "CALIBRANT_TOKEN"

_SECRET = (
    WEBHOOK,
    TOKEN,
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
    "AWS_SECRET_ACCESS_KEY",
)
_ADDRESSES = ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", WEBHOOK)
_LOGIN = re.compile(r"(?<=://)[^\s/]*@")
_PASSWORD = re.compile(r"://[^/:]*:(.+)@|[?&]\w*(?:password|token|pwd|key|secret)=([^&]+)")
_SHORTEST = 4  # hiding less would garble ordinary words


def without_secrets(text: str, webhook: str | None = None) -> str:
    """The text less the login of any URL, and less every secret that the environment holds.

    >>> without_secrets("http://ann:hunter2@host/api timed out")
    'http://***@host/api timed out'
    """
    secrets = [webhook or "", *(os.environ.get(name, "") for name in _SECRET)]
    for address in (webhook or "", *(os.environ.get(name, "") for name in _ADDRESSES)):
        secrets += [part for found in _PASSWORD.findall(address) for part in found]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _LOGIN.sub(f"{HIDDEN}@", text)

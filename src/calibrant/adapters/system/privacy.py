"""Keeping secrets out of what is printed, posted and stored, and other tools' telemetry off."""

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

_OFF = {
    "DO_NOT_TRACK": "true",  # MLflow ignores "1"
    "DVC_NO_ANALYTICS": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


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


def switch_off_telemetry() -> None:
    """Call this before importing those tools. A variable that the user has set is left alone."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)

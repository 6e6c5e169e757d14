"""Keeping secrets out of what is printed, posted and stored, and other tools' telemetry off."""

import os
import re
from urllib.parse import unquote

WEBHOOK, TOKEN, STORE_URL = "CALIBRANT_WEBHOOK", "CALIBRANT_TOKEN", "CALIBRANT_STORE_URL"

_MASK = "***"
_SECRET_VARIABLES = (
    WEBHOOK,
    TOKEN,
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
    "AWS_SECRET_ACCESS_KEY",
    "PGPASSWORD",
)
_URL_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "PREFECT_API_URL",
    WEBHOOK,
    STORE_URL,
)
_LOGIN = re.compile(r"(?<=://)[^\s/]*@")
_PASSWORD = re.compile(r"://[^/:]*:(.+)@|[?&]\w*(?:password|token|pwd|key|secret)=([^&]+)")
_MIN_SECRET_LENGTH = 4  # masking a shorter one would garble ordinary words

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "true",  # MLflow ignores "1"
    "DVC_NO_ANALYTICS": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def without_secrets(text: str, webhook: str | None = None) -> str:
    """Mask the credentials of any URL in the text, and every secret that the environment holds.

    >>> without_secrets("http://ann:hunter2@host/api timed out")
    'http://***@host/api timed out'
    """
    secrets = [webhook or "", *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for address in (webhook or "", *(os.environ.get(name, "") for name in _URL_VARIABLES)):
        secrets += [part for found in _PASSWORD.findall(address) for part in found]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _MASK)
    return _LOGIN.sub(f"{_MASK}@", text)


def switch_off_telemetry() -> None:
    """Call this before importing MLflow, DVC or Prefect. It overrides no variable that is set."""
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)

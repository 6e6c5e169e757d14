"""Running the routes under uvicorn, until a signal."""

import logging
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from ..core.errors import ConfigError
from ..system.console import say
from ..system.secrets import TOKEN
from .addresses import is_loopback
from .chore import log
from .service import Service

# MLflow would wait two minutes for each of several tries. The follower asks again by itself.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "8"}
_LAST_REQUESTS_SECONDS = 20


def run_server(
    model: str | None, incoming: Path | None, host: str, port: int, most_mb: float
) -> None:
    """SIGTERM or Ctrl-C answers the requests under way, and writes every row."""
    token = os.environ.get(TOKEN, "").strip() or None
    if not token and not is_loopback(host):
        raise ConfigError(
            f"Other machines could reach --host {host}. Set {TOKEN} to a long random text, which "
            "callers then send as `Authorization: Bearer ...`."
        )
    import uvicorn

    from .app import make_app

    for name, value in _IMPATIENT.items():
        os.environ.setdefault(name, value)
    _log_to_the_terminal()
    # After its own clean stop, uvicorn raises the signal again, which must not be fatal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        Service(model, incoming) as service,
        _bound(host, port) as door,
    ):
        config = uvicorn.Config(
            make_app(service, token, int(most_mb * 2**20)),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
        )
        address = f"http://{f'[{host}]' if ':' in host else host}:{door.getsockname()[1]}"
        say(f"Listening at {address}. Its routes are described at {address}/docs.")
        say(f"Rows and labels are logged in {service.incoming}. Press Ctrl-C to stop.")
        uvicorn.Server(config).run([door])


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        door = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Change --port or --host."
        ) from None
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
    return door


def _log_to_the_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

"""Running the HTTP server: its socket, its signals, and its log."""

import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

import uvicorn

from ..adapters.system.console import say
from ..core.errors import ConfigError
from .background import log
from .routes import Access, Front, make_app
from .service import Service

_SHUTDOWN_SECONDS = 20


class Listening(NamedTuple):
    """Where and how the server listens. The times are in seconds."""

    host: str
    port: int
    keep_alive: int
    drain: float
    """How long it goes on answering after SIGTERM, so that a balancer can take it out first."""


class _Server(uvicorn.Server):
    drain, stop_at = 0.0, float("inf")

    @property
    def is_ready(self) -> bool:
        return not self.should_exit and self.stop_at == float("inf")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self.is_ready:
            self.stop_at = time.monotonic() + self.drain
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or time.monotonic() >= self.stop_at


def run_server(start: Callable[[], Service], access: Access, listening: Listening) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the open requests and write every row."""
    host, port, keep_alive, drain = listening
    _log_to_the_terminal()
    # After its graceful shutdown, uvicorn raises the signal again, which must not be fatal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), start() as service, _listen(host, port) as listener:
        app = make_app(service, access, lambda: server.is_ready)
        config = uvicorn.Config(
            Front(app, service.answerer.metrics, access),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server: _Server = _Server(config)
        server.drain = drain
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Listening at {address}. Its routes are described at {address}/docs.")
        say(f"Rows and labels are logged in {service.destination}. Press Ctrl-C to stop.")
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Change --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each connection inherits it
    return listener


def _log_to_the_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

"""The HTTP routes around a `Service`, and who may call them."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ..adapters.reports.pages import render
from ..adapters.system.privacy import TOKEN
from ..core.errors import ConfigError, InputError
from ..version import __version__
from .answering import Gatherer
from .metrics import Metrics
from .schemas import (
    EXAMPLE_ID,
    LabelsAnswer,
    LabelsRequest,
    MultilabelAnswer,
    PredictAnswer,
    PredictRequest,
    Refusal,
    examples,
    parsed,
)
from .service import Service

_DRAIN_SECONDS = 1
_SMALL_BODY = 50_000  # bytes; a smaller body is faster to answer than to hand to a thread
_STORE_THREADS, _LABEL_SECONDS = 8, 15


class Access(NamedTuple):
    """Who may call, and with how large a body."""

    token: str | None
    """If there is one, it is required to send data, or to see details of the model."""
    hosts: Collection[str]
    """If not, the names besides loopback's by which this server may be called."""
    max_bytes: int

    @classmethod
    def of(cls, host: str, allowed_hosts: str, max_mb: float) -> Self:
        """For a server that listens on `host`, with the environment's token."""
        token = os.environ.get(TOKEN, "").strip() or None
        if not token and not is_loopback(host):
            raise ConfigError(
                f"Other machines could reach --host {host}. Set {TOKEN} to a long random string, "
                "which callers then send as `Authorization: Bearer ...`."
            )
        hosts = frozenset(_hostname(f"//{name.strip()}") for name in allowed_hosts.split(","))
        return cls(token, hosts - {""}, int(max_mb * 2**20))

    def allows(self, request: Request) -> bool:
        """With no token, it blocks only cross-site requests from a page in the user's browser."""
        if self.token is None:
            return (origin := request.headers.get("origin")) is None or self.knows(origin)
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode(), self.token.encode())
        return scheme.lower() == "bearer" and is_right

    def knows(self, url: str) -> bool:
        """Whether a URL's host is this server's."""
        return is_loopback(name := _hostname(url)) or name in self.hosts


class Front:
    """Measures each request. With no token it refuses a foreign Host, as of a DNS rebinding."""

    def __init__(self, app: FastAPI, metrics: Metrics, access: Access) -> None:
        self._app, self._metrics, self._access = app, metrics, access
        self._routes = {getattr(route, "path", "") for route in app.routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, app = time.perf_counter(), 500, self._app

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        host = None if self._access.token else dict(scope["headers"]).get(b"host")
        if host and not self._access.knows(f"//{host.decode('latin-1')}"):
            app = _json({"detail": f"Host: Add it to --allowed-hosts, or set {TOKEN}."}, 403)  # type: ignore[assignment]
        try:
            await app(scope, receive, noting_status)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.count_request(route, status, time.perf_counter() - start)


class _BareRoute(APIRoute):
    """Takes a request and returns a response. It skips FastAPI's own parsing, for speed."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def make_app(service: Service, access: Access, is_ready: Callable[[], bool]) -> FastAPI:
    """Build the app."""
    app = FastAPI(title="Calibrant", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class, gatherer = _BareRoute, Gatherer(service.answerer)
    for error in (InputError, ConfigError):
        app.add_exception_handler(error, _bad_request)
    # Calls that wait for the store have threads of their own, so that no prediction waits for one.
    store_threads = ThreadPoolExecutor(_STORE_THREADS)

    def authorize(request: Request) -> None:
        if not access.allows(request):
            problem = f"Authorization: Send `Bearer` and the server's {TOKEN}."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    async def body_of(request: Request) -> bytes:
        authorize(request)
        return await _read_body(request, access.max_bytes)

    def answer_unbatched(body: bytes) -> Response:
        return _json(service.predict(**vars(parsed(PredictRequest, body))).as_data())

    is_multilabel = service.answerer.serving().default.bundle.schema.is_multilabel

    @app.post(
        "/predict", **_openapi(PredictRequest, MultilabelAnswer if is_multilabel else PredictAnswer)
    )
    async def predict(request: Request) -> Response:
        """Calibrate a model's scores with its champion, and log them for the monitor."""
        if len(body := await body_of(request)) > _SMALL_BODY:
            return await run_in_threadpool(answer_unbatched, body)
        checked = service.answerer.check(vars(parsed(PredictRequest, body)))
        return _json((await gatherer.answer(checked)).as_data())

    @app.post("/labels", **_openapi(LabelsRequest, LabelsAnswer))
    async def labels(request: Request) -> Response:
        """Log the true labels of rows that have been served."""
        body = await body_of(request)
        logging = store_threads.submit(lambda: service.label(**vars(parsed(LabelsRequest, body))))
        try:
            count = await asyncio.wait_for(asyncio.wrap_future(logging), _LABEL_SECONDS)
        except OSError as error:  # as a timeout is too
            why = str(error) or "The store does not answer."
            problem = f"The labels are not acknowledged, so send them again. {why}"
            raise HTTPException(503, problem, {"Retry-After": "5"}) from None
        return _json({"labels": count})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health(request: Request) -> Response:
        """Report ok or degraded. A degraded service still answers, and lists its problems."""
        found = service.health()
        return _json(found if access.allows(request) else {"status": found["status"]})

    @app.get("/ready")
    @app.head("/ready", include_in_schema=False)
    async def ready(request: Request) -> Response:
        """Whether to send it predictions: 200 while a bundle is loaded, and 503 once it drains."""
        return _json({"ready": is_ready()}, 200 if is_ready() else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Requests, latency, decisions, the guard and the monitor's findings, for Prometheus."""
        authorize(request)
        return Response(
            await run_in_threadpool(service.metrics), media_type="text/plain; version=0.0.4"
        )

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> HTMLResponse:
        """Our own page, since Swagger UI needs the internet and runs a third party's code."""
        health = service.health() if access.allows(request) else None
        bodies = examples(service.bundle.contract) if health else {}
        answers = {}
        with suppress(InputError):  # as when the example's segment is not one of the fit's
            if bodies:
                answer = service.answerer.rehearse(bodies["/predict"] | {"ids": [EXAMPLE_ID]})
                answers = {"/predict": answer.as_data(), "/labels": {"labels": 1}}
        facts = {
            "answers": answers,
            "api": app.openapi(),
            "address": str(request.base_url),
            "has_token": bool(access.token),
        }
        return HTMLResponse(render("api.html", {}, health=health, examples=bodies, **facts))

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


async def _bad_request(request: Request, error: Exception) -> Response:
    return _json({"detail": str(error).encode(errors="replace").decode()}, 400)


def _openapi(request: type[BaseModel], answer: type[BaseModel]) -> dict[str, Any]:
    """A route reads its own body, to enforce the size limit, so FastAPI needs its schema."""
    content = {"application/json": {"schema": request.model_json_schema()}}
    return {
        "response_model": answer,
        "responses": {status: {"model": Refusal} for status in (400, 401, 413)},
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


async def _read_body(request: Request, max_bytes: int) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    chunks = request.stream()
    try:
        while max(declared, len(body)) <= max_bytes:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
    except ClientDisconnect:
        raise HTTPException(400, "body: It was cut short.") from None
    # Drain the rest: most clients read nothing until they have sent it, and would see a reset.
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in chunks:
                pass
    raise HTTPException(
        413, f"body: It is over {max_bytes:,} bytes. Send fewer rows, or raise --max-mb."
    )


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    """Whether a host is certainly this machine. It does no DNS lookup.

    >>> [is_loopback(host) for host in ("127.0.0.1", "::1", "localhost", "0.0.0.0", "")]
    [True, True, True, False, False]
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@lru_cache(maxsize=64)
def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""

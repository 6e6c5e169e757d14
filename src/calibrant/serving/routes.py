"""The HTTP server around a `Service`: its request schemas, its routes, and uvicorn."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from ..adapters.reports.pages import render
from ..adapters.system.console import say
from ..adapters.system.privacy import TOKEN
from ..core.errors import ConfigError, InputError, unknown_name
from ..model.bundle.contract import Contract
from ..version import __version__
from .answering import Gatherer
from .background import log
from .service import Service

Item = TypeVar("Item")
Body = TypeVar("Body", bound=BaseModel)

List = Annotated[list[Item], Field(max_length=100_000, fail_fast=True)]
Matrix = List[List[float]]
Members = List[Matrix]
Named = List[dict[str, Any] | List[dict[str, Any]] | None]
Name = Annotated[str, Field(max_length=200)] | int
Value = Name | bool | float

_DRAIN_SECONDS = 1
_SMALL_BODY = 50_000  # bytes; a smaller body is faster to answer than to hand to a thread

# MLflow's default is several tries of two minutes each. The follower retries by itself.
_MLFLOW_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "8"}
_SHUTDOWN_SECONDS = 20


def _optional(description: str) -> Any:
    return Field(default=None, description=description)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())


class PredictRequest(_Strict):
    """A model's raw scores, under exactly one of the first four fields."""

    logits: Matrix | List[float] | Members | None = _optional(
        "A list for each row, in the classes' order, or one for each ensemble member."
    )
    probabilities: Matrix | List[float] | Members | Named | None = _optional(
        "The same, or for two classes one number a row, for the positive class; or by name."
    )
    logprobs: List[List[float | None]] | List[float] | Members | Named | None = _optional(
        "Log-probabilities, in those shapes or an API's. A null is a class outside the top k."
    )
    votes: Matrix | List[List[str | None]] | None = _optional(
        "Counts from repeated samples, or the answers themselves."
    )
    ids: List[Name] | None = _optional("One for each row, never used again. The default is random.")
    features: Matrix | List[List[Value | None]] | dict[str, List[Value | None]] | None = _optional(
        "If the fit had features: a list for each row, or each feature's values by its name."
    )
    segments: dict[str, List[Value | None]] | List[Value | None] | None = _optional(
        "Each segment's values by its name, or the values of the only one."
    )
    groups: List[Name] | None = _optional("Each row's group, if the project has groups.")
    alpha: float | None = _optional("Another of the fitted miscoverage levels α.")
    model_version: Name | None = _optional(
        "The base model that made the scores. Without it, the default answers."
    )


class PredictAnswer(BaseModel):
    """The bundle's answer. After classes, each list has an item for each row."""

    model_config = ConfigDict(protected_namespaces=())

    version: int | None = Field(description="The registered version that answered.")
    model_version: str | None = Field(description="The base model that it was fitted for.")
    classes: list[str] = Field(description="The order of each row's probabilities.")
    ids: list[str] = Field(description="The ids under which to post the rows' labels.")
    probabilities: list[list[float]] = Field(description="The calibrated probabilities.")
    label: list[str] = Field(description="The predicted class.")
    confidence: list[float] = Field(description="Its probability.")
    sets: list[list[str]] = Field(description="The prediction set, the likeliest class first.")
    accept: list[bool] = Field(description="Whether to act on it without a person.")
    unfamiliar: list[bool] = Field(description="Whether the row is out of distribution.")
    action: list[str] = Field(description="A class, or review.")
    audit: list[bool] = Field(description="Whether the row is in the random sample to label.")
    guarded: list[bool] = Field(description="Whether the guard held the row back, or would have.")
    warnings: list[str] | None = _optional("Present only if there are warnings.")


class LabelsRequest(_Strict):
    """True labels. They may arrive at any time, and an id's last label counts."""

    ids: List[Name] = Field(description="The rows' ids, as in their answers.")
    labels: List[Value] = Field(description="The class of each, by its name in the answers.")
    model_version: Name | None = _optional("The base model that was `right` or `wrong`.")


class LabelsAnswer(BaseModel):
    """Sent once the labels are on disk."""

    labels: int = Field(description="How many were logged.")


class Refusal(BaseModel):
    """Why the request was refused."""

    detail: str = Field(description="The field at fault, and the fix.")


def parsed(kind: type[Body], body: bytes) -> Body:
    """Parse and validate a body. Of a union's many errors, report the most deeply nested."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
    unknown = [one["loc"][0] for one in problems if one["type"] == "extra_forbidden"]
    if unknown:
        raise InputError(unknown_name("field", str(unknown[0])[:100], kind.model_fields))
    too_long = [one for one in problems if one["type"] == "too_long"]
    worst = max(too_long or problems, key=lambda one: sum(type(at) is int for at in one["loc"]))
    if not worst["loc"]:
        fields = ", ".join(kind.model_fields)
        raise InputError(f"body: {worst['msg']}. Send one JSON object, whose fields are: {fields}.")
    place = "".join(f"[{part}]" for part in worst["loc"] if isinstance(part, int))
    why = (
        "Input should be text or a whole number" if worst["type"] == "string_type" else worst["msg"]
    )
    raise InputError(f"{worst['loc'][0]}{place}: {why}.")


class _BareRoute(APIRoute):
    """Takes a request and returns a response. It skips FastAPI's own parsing, for speed."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def make_app(service: Service, token: str | None, max_bytes: int) -> FastAPI:
    """Build the app. Any `token` is required to send data, or to see details of the model."""
    app = FastAPI(title="Calibrant", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class, gatherer = _BareRoute, Gatherer(service.answerer)
    for error in (InputError, ConfigError):
        app.add_exception_handler(error, _bad_request)

    def is_allowed(request: Request) -> bool:
        if token is None:  # block cross-site requests from a page in the user's browser
            origin = request.headers.get("origin")
            return origin is None or is_loopback(urlsplit(origin).hostname or "")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())

    async def body_of(request: Request) -> bytes:
        if not is_allowed(request):
            problem = f"Authorization: Send `Bearer` and the server's {TOKEN}."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return await _read_body(request, max_bytes)

    def answer_unbatched(body: bytes) -> Response:
        return _json(service.predict(**vars(parsed(PredictRequest, body))).as_data())

    @app.post("/predict", **_openapi(PredictRequest, PredictAnswer))
    async def predict(request: Request) -> Response:
        """Calibrate a model's scores with its champion, and log them for the monitor."""
        if len(body := await body_of(request)) > _SMALL_BODY:
            return await run_in_threadpool(answer_unbatched, body)
        checked = service.answerer.check(vars(parsed(PredictRequest, body)))
        return _json((await gatherer.answer(checked)).as_data())

    @app.post("/labels", **_openapi(LabelsRequest, LabelsAnswer))
    async def labels(request: Request) -> Response:
        """Log the true labels of rows that have been served."""
        given = await run_in_threadpool(parsed, LabelsRequest, await body_of(request))
        try:
            count = await run_in_threadpool(service.label, **vars(given))
        except OSError as error:
            raise HTTPException(503, f"No label was logged, so send them again: {error}") from None
        return _json({"labels": count})

    @app.get("/health")
    async def health(request: Request) -> Response:
        """Report ok or degraded. A degraded service still answers, and lists its problems."""
        found = service.health()
        return _json(found if is_allowed(request) else {"status": found["status"]})

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> HTMLResponse:
        """Our own page, since Swagger UI needs the internet and runs a third party's code."""
        health = service.health() if is_allowed(request) else None
        examples = _examples(service.bundle.contract) if health else {}
        facts = {"api": app.openapi(), "address": str(request.base_url), "has_token": bool(token)}
        return HTMLResponse(render("api.html", {}, health=health, examples=examples, **facts))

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


def _examples(contract: Contract) -> dict[str, Any]:
    """For each route, an example body that is valid for this bundle."""
    classes, kind = contract.schema.classes, contract.schema.scores
    others = len(classes) - 1
    scores: dict[str, Any] = {
        "logits": {"logits": [[4] + [-1] * others]},
        "log_probabilities": {"logprobs": [[-0.1] + [-9] * others]},
        "probabilities": {"probabilities": [[0.8] + [round(0.2 / others, 6)] * others]},
        "confidence": {"probabilities": [0.8]},
        "votes": {"votes": [[9] + [0] * others]},
    }
    body = scores[kind]
    if contract.needs_features:
        body["features"] = [[0] * (contract.feature_count or 1)]
        if categories := contract.schema.categories:
            names = contract.schema.feature_names
            body["features"] = {name: list(categories.get(name, [0])[:1]) for name in names}
    if contract.segment_names:
        known = contract.correction.spellings_ if contract.correction else {}
        body["segments"] = {
            name: known.get(name, ["a value"])[:1] for name in contract.segment_names
        }
    return {"/predict": body, "/labels": {"ids": ["THE-ANSWERS-ID"], "labels": [classes[0]]}}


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


def run_server(
    model: str | None, incoming: Path | None, host: str, port: int, max_mb: float
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the open requests and write every row."""
    token = os.environ.get(TOKEN, "").strip() or None
    if not token and not is_loopback(host):
        raise ConfigError(
            f"Other machines could reach --host {host}. Set {TOKEN} to a long random string, which "
            "callers then send as `Authorization: Bearer ...`."
        )
    for name, value in _MLFLOW_TIMEOUTS.items():
        os.environ.setdefault(name, value)
    _log_to_the_terminal()
    # After its graceful shutdown, uvicorn raises the signal again, which must not be fatal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        Service(model, incoming) as service,
        _listen(host, port) as listener,
    ):
        config = uvicorn.Config(
            make_app(service, token, int(max_mb * 2**20)),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Listening at {address}. Its routes are described at {address}/docs.")
        say(f"Rows and labels are logged in {service.incoming}. Press Ctrl-C to stop.")
        uvicorn.Server(config).run([listener])


def is_loopback(host: str) -> bool:
    """Whether a host is certainly this machine. It does no DNS lookup.

    >>> [is_loopback(host) for host in ("127.0.0.1", "::1", "localhost", "0.0.0.0", "")]
    [True, True, True, False, False]
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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

"""The HTTP routes around a `Service`."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from ..bundle.contract import Contract
from ..core.errors import ConfigError, InputError
from ..reporting.pages import render
from ..system.secrets import TOKEN
from ..version import __version__
from .addresses import is_loopback
from .bodies import LabelsAnswer, LabelsRequest, PredictAnswer, PredictRequest, Refusal, parsed
from .gathering import Gatherer
from .service import Service

_DISCARDING_SECONDS = 1
_SMALL_BODY = 50_000  # bytes, which take less time to answer than to hand to a thread


class _BareRoute(APIRoute):
    """Takes a request and returns a response. It skips FastAPI's own parsing, for speed."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def make_app(service: Service, token: str | None, most_bytes: int) -> FastAPI:
    """With a `token`, every route that takes or tells anything of the model needs it."""
    app = FastAPI(title="Calibrant", version=__version__, docs_url=None, redoc_url=None)
    app.router.route_class, gatherer = _BareRoute, Gatherer(service.answerer)
    for error in (InputError, ConfigError):
        app.add_exception_handler(error, _refuse)

    def is_allowed(request: Request) -> bool:
        if token is None:  # but a page elsewhere could have the user's browser post here
            origin = request.headers.get("origin")
            return origin is None or is_loopback(urlsplit(origin).hostname or "")
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())

    async def body_of(request: Request) -> bytes:
        if not is_allowed(request):
            problem = f"Authorization: Send `Bearer` and the server's {TOKEN}."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return await _read(request, most_bytes)

    def answer_alone(body: bytes) -> Response:
        return _json(service.predict(**vars(parsed(PredictRequest, body))).as_data())

    @app.post("/predict", **_described(PredictRequest, PredictAnswer))
    async def predict(request: Request) -> Response:
        """Calibrate a model's scores with the champion, and log them for the monitor."""
        if len(body := await body_of(request)) > _SMALL_BODY:
            return await run_in_threadpool(answer_alone, body)
        checked = service.answerer.check(vars(parsed(PredictRequest, body)))
        return _json((await gatherer.answer(checked)).as_data())

    @app.post("/labels", **_described(LabelsRequest, LabelsAnswer))
    async def labels(request: Request) -> Response:
        """Log the true labels of rows that have been served."""
        given = await run_in_threadpool(parsed, LabelsRequest, await body_of(request))
        try:
            count = await run_in_threadpool(service.label, given.ids, given.labels)
        except OSError as error:
            raise HTTPException(503, f"No label was logged, so send them again: {error}") from None
        return _json({"labels": count})

    @app.get("/health")
    async def health(request: Request) -> Response:
        """Say whether all is ok, or degraded: it then still answers, and lists its problems."""
        found = service.health()
        return _json(found if is_allowed(request) else {"status": found["status"]})

    @app.get("/docs", include_in_schema=False)
    async def docs(request: Request) -> HTMLResponse:
        """Our own page, since Swagger's needs the internet and would run another site's code."""
        health = service.health() if is_allowed(request) else None
        examples = _examples(service.bundle.contract) if health else {}
        facts = {"api": app.openapi(), "address": str(request.base_url), "has_token": bool(token)}
        return HTMLResponse(render("api.html", {}, health=health, examples=examples, **facts))

    return app


def _json(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    return _json({"detail": str(error).encode(errors="replace").decode()}, 400)


def _described(request: type[BaseModel], answer: type[BaseModel]) -> dict[str, Any]:
    """A route reads its own body, to stop at a limit, so FastAPI must be told its schema."""
    content = {"application/json": {"schema": request.model_json_schema()}}
    return {
        "response_model": answer,
        "responses": {status: {"model": Refusal} for status in (400, 401, 413)},
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def _examples(contract: Contract) -> dict[str, Any]:
    """A body for each route that the bundle takes."""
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


async def _read(request: Request, most: int) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    chunks = request.stream()
    try:
        while max(declared, len(body)) <= most:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
    except ClientDisconnect:
        raise HTTPException(400, "body: It was cut short.") from None
    # Most clients read no answer until they have sent everything, and would see only a reset.
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_DISCARDING_SECONDS):
            async for _ in chunks:
                pass
    raise HTTPException(
        413, f"body: It is over {most:,} bytes. Send fewer rows, or raise --max-mb."
    )

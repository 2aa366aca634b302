"""The routes."""

import importlib.metadata
import time
from functools import cache, partial
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway.core import Gateway
from gateway.fronts.http import errors, requests, tokenizing
from gateway.fronts.http.admin_api import calls, commands, server_info
from gateway.fronts.http.generation import Generation
from gateway.fronts.http.messages_api.requests import COUNT_TOKENS, MESSAGES
from gateway.fronts.http.openapi import describe_api
from gateway.fronts.http.queries import Answer
from gateway.fronts.http.responses_api.requests import RESPONSES, refuse_stored
from gateway.fronts.http.routes import Json, Query, Route
from gateway.fronts.http.tokens_api.requests import GENERATE
from seedspec.errors import RequestError
from seedspec.types import ModelInfo

_POSTS: list[Route | Query | calls.Command] = [
    tokenizing.TOKENIZE,
    tokenizing.DETOKENIZE,
    requests.COMPLETIONS,
    requests.CHAT_COMPLETIONS,
    RESPONSES,
    MESSAGES,
    COUNT_TOKENS,
    GENERATE,
    *commands.COMMANDS,
]


def build_app(gateway: Gateway) -> FastAPI:
    # Its own spans would double the gateway's, trace every probe, and quote users in their errors.
    app = FastAPI(
        version=importlib.metadata.version("seedspec"),
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(server_info.UnderVllmPrefix)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, errors.respond)
    for status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        app.add_exception_handler(status, _list_routes)
    describe_routes = cache(partial(describe_api, app, _POSTS))
    started = int(time.time())

    for route in _POSTS:
        _add_post(app, gateway, route)
    for add_route in (app.get, app.delete):
        add_route("/v1/responses/{id:path}", status_code=HTTPStatus.NOT_FOUND)(refuse_stored)
    _add_trainers_routes(app, gateway)

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        gateway.keys.check(request.headers)
        catalog = await gateway.latest_catalog()
        return {"object": "list", "data": list(map(describe_model, catalog.models))}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Json:
        gateway.keys.check(request.headers)
        return describe_model((await gateway.latest_catalog()).named(name).model)

    def describe_model(model: ModelInfo) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "seedspec",
            "max_model_len": model.context_length,
            "system_fingerprint": model.fingerprint,
            "fingerprint_parts": model.fingerprint_parts,
            "revision": model.revision or None,
            "parent": model.parent or None,
            "weight_version": model.weight_version or None,
        }

    @app.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str | None = None) -> Json:
        gateway.keys.check(request.headers)
        return tokenizing.describe_tokenizer((await gateway.latest_catalog()).named(model))

    @app.get("/version")
    async def version() -> Json:
        return {"version": app.version}

    @app.get("/openapi.json")
    def openapi() -> Response:  # on another thread, since it is not async
        return JSONResponse(describe_routes())

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        if cause := gateway.why_not_ready:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, cause)
        return {"status": "ok"} | ({"warnings": it} if (it := gateway.warnings) else {})

    @app.get("/metrics")
    async def metrics() -> Response:
        body = generate_latest(gateway.metrics.registry)
        return Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _add_trainers_routes(app: FastAPI, gateway: Gateway) -> None:
    """Adds the routes that trainers call, and that change nothing."""
    for path in commands.NCCL_ROUTES:
        app.post(path, status_code=HTTPStatus.NOT_IMPLEMENTED)(commands.refuse_nccl)

    @app.get("/is_paused")
    async def is_paused(request: Request) -> Json:
        gateway.keys.check(request.headers)
        return {"is_paused": gateway.updates.is_paused}

    @app.get("/server_info")
    async def describe_server(request: Request) -> Json:
        gateway.keys.check(request.headers)
        return await server_info.describe_server(gateway)

    @app.get("/get_world_size")  # TRL asks this first, and would hide a refusal behind a KeyError
    async def world_size() -> Json:
        return {"world_size": 1}

    @app.get(f"{server_info.VLLM_PREFIX}/version")
    async def vllm_version() -> Json:
        return {"version": server_info.VLLM_VERSION, "seedspec_version": app.version}


def _add_post(app: FastAPI, gateway: Gateway, route: Route | Query | calls.Command) -> None:
    @app.post(route.path, summary=route.summary)
    async def post(request: Request) -> Response:
        if isinstance(route, Route):
            return Generation(gateway, request, route)
        if isinstance(route, calls.Command):
            return await calls.respond(gateway, request, route)
        return Answer(gateway, request, route)


async def _list_routes(request: Request, error: Exception) -> Response:
    """Refuses a path or a method that no route has, in the shape of the API that it is under."""
    assert isinstance(error, HTTPException)
    if f"{request.scope['path']}/".startswith(f"{MESSAGES.path}/"):
        request.state.describe_error = MESSAGES.describe_error
    routes = (f"{method} {it.path_format}" for it in request.app.routes for method in it.methods)
    cause = f"there is no such route; the routes are {', '.join(sorted(routes))}"
    return await errors.respond(request, HTTPException(error.status_code, cause, error.headers))

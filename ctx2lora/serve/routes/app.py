"""The FastAPI application: authorisation, reading bodies, and the table of routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request as HttpRequest
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ctx2lora.engine.inputs import InputProcessor
from ctx2lora.serve.api import protocol
from ctx2lora.serve.api.protocol import ApiError, Body, Model, model_name, no_such_model
from ctx2lora.serve.api.redaction import without_paths
from ctx2lora.serve.drain import unless
from ctx2lora.serve.routes import tokenization
from ctx2lora.serve.routes.management import Management
from ctx2lora.serve.routes.responses import ResponseBuilder
from ctx2lora.serve.service import Service
from ctx2lora.serve.settings import Access

_ADMIN = "admin"  # the tag of the routes that change adapters or the cache
# Once parsed, an object takes some hundred bytes, however short it is in the body.
BYTES_PER_CONTAINER, LEAST_CONTAINERS = 64, 1024


def make_app(service: Service, management: Management, access: Access, body_bytes: int) -> FastAPI:
    started, drain, catalog = int(time.time()), service.drain, service.catalog

    lister = ThreadPoolExecutor(1, "ctx2lora list")  # ten thousand folders take a second

    def error_json(error: ApiError) -> str:
        return json.dumps(error.body(without_paths(str(error), access, catalog.base_name)))

    async def authorise(request: HttpRequest) -> None:
        route = request.scope["route"]
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_user, is_admin = (
            key is not None
            and scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode("latin-1"), key.encode())
            for key in (access.api_key, access.admin_key)
        )
        if _ADMIN in route.tags and access.admin_key is not None and not is_admin:
            status = 403 if is_user else 401
            raise ApiError(status, "this route needs the admin key", code="invalid_api_key")
        if route.path != "/health" and access.api_key is not None and not (is_user or is_admin):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def read(request: HttpRequest, kind: type[Body]) -> Body:
        # A web page can post other types to a local port without the browser asking it first.
        if (
            request.headers.get("content-type", "").partition(";")[0].strip().lower()
            != "application/json"
        ):
            raise ApiError(415, "send JSON, with the Content-Type application/json")
        too_large, data = ApiError(413, f"the body is over {body_bytes} bytes"), bytearray()
        if int(request.headers.get("content-length", 0)) > body_bytes:
            raise too_large

        async def receive() -> None:
            async for part in request.stream():
                data.extend(part)
                if len(data) > body_bytes:
                    raise too_large

        await unless(drain.begun, receive())  # without its body, a request is not yet accepted
        most = max(body_bytes // BYTES_PER_CONTAINER, LEAST_CONTAINERS)
        if protocol.has_more_containers(data, most):
            raise ApiError(413, f"the body has over {most} objects and lists")
        return protocol.parse(kind, bytes(data))

    async def generate(request: HttpRequest, body: protocol.GenerationBody) -> Response:
        async def hung_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        request.state.notes["model"] = model_name(body.model)
        job, updates = await service.start(body, hung_up)
        builder = ResponseBuilder(body, job, request.state.notes)
        return builder.stream(updates, error_json) if body.stream else await builder.whole(updates)

    async def with_tokenizer(
        model: Model | None, work: Callable[[InputProcessor], Any]
    ) -> Response:
        with service.limiter.one(service.queue_owner(model)):
            return (await service.with_processor(model, lambda each: JSONResponse(work(each))))[1]

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "ctx2lora",
            "parent": None if name == catalog.base_name else catalog.base_name,
            "max_model_len": service.max_length,
        }

    async def refuse(_: HttpRequest, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "the client has gone")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "the server failed; see its log")
        service.metrics.refused.labels(error.status).inc()
        return Response(error_json(error), error.status, media_type="application/json")

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorise)])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.engine.failure is not None:
            raise ApiError(503, "the engine has failed; see the log")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        names = await asyncio.wrap_future(lister.submit(catalog.names))
        return JSONResponse({"object": "list", "data": list(map(card, names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if not await asyncio.to_thread(catalog.has, name):
            raise no_such_model(name)
        return card(name)

    @app.post("/v1/completions")
    async def completions(request: HttpRequest) -> Response:
        return await generate(request, await read(request, protocol.CompletionBody))

    @app.post("/v1/chat/completions")
    async def chat(request: HttpRequest) -> Response:
        return await generate(request, await read(request, protocol.ChatBody))

    @app.post("/tokenize")
    async def tokenize(request: HttpRequest) -> Response:
        body = await read(request, protocol.Tokenize)
        return await with_tokenizer(body.model, partial(tokenization.tokenize, body))

    @app.post("/detokenize")
    async def detokenize(request: HttpRequest) -> Response:
        body = await read(request, protocol.Detokenize)
        return await with_tokenizer(body.model, partial(tokenization.detokenize, body))

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        return await with_tokenizer(model, tokenization.tokenizer_info)

    @app.post("/reset_prefix_cache", tags=[_ADMIN])
    async def reset_prefix_cache() -> dict[str, bool]:
        await service.reset_prefix_cache()
        return {"success": True}

    @app.post("/v1/load_lora_adapter", tags=[_ADMIN])
    async def load(request: HttpRequest) -> Response:
        body = await read(request, protocol.LoadAdapter)
        return PlainTextResponse(await unless(drain.over, management.load(body)))

    @app.post("/v1/unload_lora_adapter", tags=[_ADMIN])
    async def unload(request: HttpRequest) -> Response:
        body = await read(request, protocol.UnloadAdapter)
        return PlainTextResponse(await unless(drain.over, management.unload(body)))

    @app.post("/v1/documents", tags=[_ADMIN])
    async def documents(request: HttpRequest) -> dict[str, Any]:
        body = await read(request, protocol.PostDocument)
        return await unless(drain.over, management.internalize(body))

    return app

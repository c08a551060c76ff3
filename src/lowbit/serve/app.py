"""The HTTP side of a service."""

import asyncio
import gc
import signal
import socket
import time
from hmac import compare_digest
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lowbit.serve.protocol import Chat, Completion, Refusal, read_json
from lowbit.serve.service import Call, Service, refusal_for

CLIENT_LEFT = 499
DRAIN_SECONDS = 600
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(service: Service, api_key: str | None = None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and compare_digest(given.encode("latin-1"), api_key.encode())):
            raise Refusal("Send the API key as `Authorization: Bearer KEY`.", status=401, code="invalid_api_key")

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_key)])
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "lowbit"}
    card["max_model_len"] = service.context

    @guarded.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, Chat)

    @guarded.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, Completion)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return JSONResponse(card)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        service.check_health()
        return JSONResponse({"status": "ok"})

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Refusal | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
        service.metrics.requests.labels(error.status).inc()
        return JSONResponse(error.body, error.status, {"retry-after": "1"} if error.status == 429 else None)

    app.include_router(guarded)
    return app


class Exchange(Response):
    """Reads a request and answers it. It listens for the client's leaving throughout, even while nothing is sent."""

    def __init__(self, service: Service, kind: type[Chat | Completion]) -> None:
        super().__init__()
        self._service, self._kind, self._status = service, kind, CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.check_room()
        try:
            body = await self._read(Request(scope, receive))
            async with asyncio.TaskGroup() as group:
                answering = group.create_task(self._answer(body, scope, receive, send))
                leaving = group.create_task(_departure(receive))
                leaving.add_done_callback(lambda _: answering.cancel())
                answering.add_done_callback(lambda _: leaving.cancel())
        except ClientDisconnect:
            pass
        except ExceptionGroup as errors:
            raise refusal_for(errors.exceptions[0]) from None
        self._service.metrics.requests.labels(self._status).inc()

    async def _read(self, request: Request) -> bytes:
        megabytes, body = self._service.settings.max_body_mb, bytearray()
        stated = int(request.headers.get("content-length", 0))
        chunks = request.stream()
        while max(stated, len(body)) <= megabytes * 2**20:
            if not (chunk := await anext(chunks)):
                return bytes(body)
            body += chunk
        raise Refusal(f"The request is over the limit of {megabytes:g} MiB.", status=413, code="request_too_large")

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        request = await asyncio.to_thread(lambda: self._kind.read(read_json(body)))
        async with self._service.call(request) as call:
            if request.stream:
                await self._stream(call, request.stream_options.include_usage, send)
            else:
                response, self._status = Response(to_json(await call.whole()), media_type="application/json"), 200
                await response(scope, receive, send)

    async def _stream(self, call: Call, with_usage: bool, send: Send) -> None:
        async def emit(chunks: list[Any], is_last: bool = False) -> None:
            events = b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks) + b"data: [DONE]\n\n" * is_last
            await send({"type": "http.response.body", "body": events, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await emit(call.reply.opening())
        try:
            async for delta in call.deltas():
                await emit([call.reply.chunk(delta)])
            self._status, ending = 200, [call.reply.usage_chunk()] if with_usage else []
        except Refusal as refusal:
            self._status, ending = refusal.status, [refusal.body]
        await emit(ending, is_last=True)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def reserve(host: str, port: int) -> socket.socket:
    """A socket that is bound but not yet listening, so that a port in use is reported before a model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    return listener


def run(service: Service, listener: socket.socket, api_key: str | None = None) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the requests in hand."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has drained
    gc.freeze()  # or each full collection would walk all of torch and transformers between two steps
    try:
        config = uvicorn.Config(
            create_app(service, api_key), log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS
        )
        uvicorn.Server(config).run([listener])
    finally:
        service.close()
        gc.unfreeze()

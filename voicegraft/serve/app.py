"""The HTTP side: the routes of the page and of the API, and who may call them."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from voicegraft.serve.chat_request import ChatRequest
from voicegraft.serve.completions import Completions
from voicegraft.serve.conversations import Conversations
from voicegraft.serve.limits import Limits, Refusal
from voicegraft.serve.worker import Worker

LOOPBACK = ("127.0.0.1", "localhost", "::1")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
Json = dict[str, Any]


class OwnOriginOnly:
    """Another site's page may neither call the server nor, by pointing its own name here, pass for ours."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._hosts = {host.lower() for host in (*LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        problem = self._problem(Request(scope)) if scope["type"] == "http" else None
        respond = JSONResponse(_error(Request(scope), Refusal(403, problem)), 403) if problem else self._app
        await respond(scope, receive, send_with_headers)

    def _problem(self, request: Request) -> str | None:
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        own_address = (request.scope.get("server") or [None])[0]
        if request.url.hostname not in (*self._hosts, own_address):
            return "The server does not answer to this name. Start it with --allowed_host NAME."
        return None if origin in (None, f"http://{host}", f"https://{host}") else "Other origins may not call it."


def _error(request: Request, refusal: Refusal) -> Json:
    if not request.url.path.startswith("/v1/"):
        return {"error": str(refusal)}
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": None}}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    refusal = error if isinstance(error, Refusal) else Refusal(400, "The client left.")
    return JSONResponse(_error(request, refusal), refusal.status)


async def _message(request: Request, limits: Limits) -> str | bytes:
    body = await limits.body(request)
    if not request.headers.get("content-type", "").startswith("text/plain"):
        return body
    try:
        return limits.text(body.decode())
    except UnicodeError as error:
        raise Refusal(400, "The text is not UTF-8.") from error


async def _stream(
    request: Request, objects: AsyncGenerator[Json], frame: Callable[[str], str], media_type: str, last: str = ""
) -> Response:
    """Waits for the first object, so that a refused turn gets an HTTP error. A later failure ends the stream."""
    if (first := await anext(objects, None)) is None:
        raise Refusal(409, "The turn was interrupted.")

    async def frames() -> AsyncIterator[str]:
        async with aclosing(objects):
            yield frame(json.dumps(first))
            try:
                async for each in objects:
                    yield frame(json.dumps(each))
            except Refusal as refusal:
                yield frame(json.dumps(_error(request, refusal)))
            if last:
                yield frame(last)

    return StreamingResponse(frames(), media_type=media_type)


def _page_routes(worker: Worker, name: str) -> list[Route]:
    conversations = Conversations(worker)
    abilities = asdict(worker.model.conversation(worker.options).abilities)
    del abilities["longest_clip_seconds"]  # the limits have it
    description = {"name": name, **abilities, "limits": asdict(worker.limits)}

    async def about(request: Request) -> Response:
        return JSONResponse(description)

    async def start(request: Request) -> Response:
        return JSONResponse({"id": conversations.open()})

    async def end(request: Request) -> Response:
        conversations.close(request.path_params["name"])
        return Response(status_code=204)

    async def turn(request: Request) -> Response:
        events = conversations.reply(request.path_params["name"], await _message(request, worker.limits))
        return await _stream(request, events, "{}\n".format, "application/x-ndjson")

    return [
        Route("/about", about),
        Route("/conversations", start, methods=["POST"]),
        Route("/conversations/{name}", turn, methods=["POST"]),
        Route("/conversations/{name}", end, methods=["DELETE"]),
    ]


def _api_routes(worker: Worker, name: str) -> list[Route]:
    completions = Completions(worker, name)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [completions.model]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise Refusal(404, f"This server's one model is {name!r}.", "model")
        return JSONResponse(completions.model)

    async def complete(request: Request) -> Response:
        asked = ChatRequest.parse(await worker.limits.body(request))
        objects = completions.create(asked)
        if asked.stream:
            return await _stream(request, objects, "data: {}\n\n".format, "text/event-stream", last="[DONE]")
        async with aclosing(objects):
            async for each in objects:
                if "choices" in each:
                    return JSONResponse(each)
                if await request.is_disconnected():
                    break
        raise ClientDisconnect

    return [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", complete, methods=["POST"]),
    ]


def new_app(worker: Worker, name: str, hosts: Collection[str] = ()) -> Starlette:
    """`name` is what the model goes by. `hosts` are the names, beside loopback's, that the server answers to."""
    page = Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return Starlette(
        routes=[*_page_routes(worker, name), *_api_routes(worker, name), page],
        middleware=[Middleware(OwnOriginOnly, hosts)],
        exception_handlers=dict.fromkeys([Refusal, ClientDisconnect, HTTPException], _refuse),
    )

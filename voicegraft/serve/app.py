"""The HTTP side: the page, and one line of JSON for each chunk of a reply."""

import json
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from voicegraft.serve.conversations import Conversations, Limits, Refusal

LOOPBACK = ("127.0.0.1", "localhost", "::1")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
MOST_BYTES_A_CHARACTER = 4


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
        respond = JSONResponse({"error": problem}, 403) if problem else self._app
        await respond(scope, receive, send_with_headers)

    def _problem(self, request: Request) -> str | None:
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        own_address = (request.scope.get("server") or [None])[0]
        if request.url.hostname not in (*self._hosts, own_address):
            return "The server does not answer to this name. Start it with --allowed_host NAME."
        return None if origin in (None, f"http://{host}", f"https://{host}") else "Other origins may not call it."


async def _message(request: Request, limits: Limits) -> str | bytes:
    is_text = request.headers.get("content-type", "").startswith("text/plain")
    if is_text:
        max_bytes = MOST_BYTES_A_CHARACTER * limits.text_characters
        too_long = f"The text is over {limits.text_characters:,} characters."
    else:
        max_bytes = limits.upload_bytes
        too_long = f"The upload is over {limits.upload_bytes / 1e6:g} MB."
    body = bytearray()
    async for block in request.stream():
        if len(body) + len(block) > max_bytes:
            raise Refusal(413, too_long)
        body += block
    if not body:
        raise Refusal(400, "The message is empty.")
    if not is_text:
        return bytes(body)
    try:
        text = body.decode()
    except UnicodeError as error:
        raise Refusal(400, "The text is not UTF-8.") from error
    if len(text) > limits.text_characters:
        raise Refusal(413, too_long)
    return text


def new_app(conversations: Conversations, hosts: Collection[str] = ()) -> Starlette:
    async def start(request: Request) -> Response:
        return JSONResponse({"id": conversations.open(), "limits": asdict(conversations.limits)})

    async def end(request: Request) -> Response:
        conversations.close(request.path_params["name"])
        return Response(status_code=204)

    async def turn(request: Request) -> Response:
        events = conversations.reply(request.path_params["name"], await _message(request, conversations.limits))
        first = await anext(events, {"error": "The turn was interrupted."})
        if "error" in first:
            await events.aclose()
            raise Refusal(422, first["error"])

        async def lines() -> AsyncIterator[str]:
            async with aclosing(events):
                yield json.dumps(first) + "\n"
                async for event in events:
                    yield json.dumps(event) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    async def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"error": str(error)}, getattr(error, "status", 400))

    routes = [
        Route("/conversations", start, methods=["POST"]),
        Route("/conversations/{name}", turn, methods=["POST"]),
        Route("/conversations/{name}", end, methods=["DELETE"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    handlers = dict.fromkeys([Refusal, ClientDisconnect], refuse)
    return Starlette(routes=routes, middleware=[Middleware(OwnOriginOnly, hosts)], exception_handlers=handlers)

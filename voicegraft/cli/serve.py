"""`voicegraft serve`."""

import argparse
import ipaddress
import socket
from typing import Any

from voicegraft.audio import MAX_CLIP_SECONDS
from voicegraft.cli.options import add_reply_arguments, positive_integer, reply_options, speaking_model, whole_number
from voicegraft.console import say
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.serve.limits import Limits
from voicegraft.serve.worker import Worker

CONNECTIONS_A_CONVERSATION = 8  # a browser opens up to six


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reply_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=whole_number, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--allowed_host", action="append", default=[], metavar="NAME", help="a name that browsers use")
    for name, default, what in (
        ("max_upload_mb", Limits.upload_bytes // 10**6, "of one recording"),
        ("max_audio_seconds", Limits.audio_seconds, "of one recording"),
        ("max_conversations", Limits.conversations, "one more ends the longest unused"),
        ("max_stalled_seconds", Limits.stalled_seconds, "for which a client may neither send nor read"),
    ):
        parser.add_argument(f"--{name}", type=positive_integer, default=default, help=f"{what} (default: {default})")


def run(options: argparse.Namespace) -> dict[str, Any]:
    require_range("--max_audio_seconds", options.max_audio_seconds, least=1, most=MAX_CLIP_SECONDS)
    require_range("--max_stalled_seconds", options.max_stalled_seconds, least=1, most=MAX_CLIP_SECONDS)
    try:
        import uvicorn

        from voicegraft.serve.app import new_app
    except ImportError as error:
        raise VoicegraftError('It needs an extra. Install it with: pip install ".[serve]"') from error
    with _listen(options.host, options.port) as listener:  # before the slow part, which a taken port would waste
        model = speaking_model(options)
        settings = reply_options(options, model)
        conversation = model.conversation(settings)
        if conversation.speaks and model.codec.decoder_problem:
            raise VoicegraftError(f"{model.codec.decoder_problem}.")
        limits = Limits(
            upload_bytes=options.max_upload_mb * 10**6,
            audio_seconds=min(options.max_audio_seconds, conversation.abilities.longest_clip_seconds),
            conversations=options.max_conversations,
            stalled_seconds=options.max_stalled_seconds,
        )
        worker = Worker(model, settings, limits)
        worker.warm_up()
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * limits.stalled_seconds))
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            say("There is no login: anyone who can reach this address can use the model.")
        say(f"Open http://{f'[{address}]' if ':' in address else address}:{port}/ in a browser. Ctrl-C stops it.")
        app = new_app(worker, options.model.absolute().name, [options.host, *options.allowed_host])
        config = uvicorn.Config(
            app,
            limit_concurrency=CONNECTIONS_A_CONVERSATION * limits.conversations,  # each may hold an upload
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([listener])
    return {}


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, UnicodeError) as error:
        raise VoicegraftError(f"Cannot listen on --host {host} --port {port}: {error}.") from error

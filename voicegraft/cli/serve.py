"""`voicegraft serve`."""

import argparse
import ipaddress
import socket
from typing import Any

from voicegraft.audio import MAX_CLIP_SECONDS
from voicegraft.cli.options import reply_options, speaking_model
from voicegraft.console import say
from voicegraft.errors import VoicegraftError, require_range
from voicegraft.serve.limits import Limits
from voicegraft.serve.worker import Worker
from voicegraft.training.allocator import keep_freed_memory

CONNECTIONS_A_CONVERSATION = 8  # a browser opens up to six


def run(options: argparse.Namespace) -> dict[str, Any]:
    require_range("--max_audio_seconds", options.max_audio_seconds, least=1, most=MAX_CLIP_SECONDS)
    require_range("--max_stalled_seconds", options.max_stalled_seconds, least=1, most=MAX_CLIP_SECONDS)
    try:
        import uvicorn

        from voicegraft.serve.app import new_app
    except ImportError as error:
        raise VoicegraftError('It needs an extra. Install it with: pip install ".[serve]"') from error
    with _listen(options.host, options.port) as listener:  # before the slow part, which a taken port would waste
        if options.device.type == "cpu":
            keep_freed_memory()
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

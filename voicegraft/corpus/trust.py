"""Which tars a catalogue may point to. It is data, and may have come from anyone.

Any catalogue may name tars within its own folder, and plain URLs. Commands and all other addresses are followed only
from a catalogue on this machine, and only if the user has given `voicegraft index` that same list of tars.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from voicegraft.console import say
from voicegraft.corpus.shard_format import CATALOGUE_NAME
from voicegraft.corpus.storage import PIPE, Folder, is_local
from voicegraft.errors import VoicegraftError

TRUSTED_FOLDERS_VARIABLE = "VOICEGRAFT_TRUST"
# It may become part of a command, so it has none of the shell's characters. No step starts with a dot, as `..` does.
WITHIN_FOLDER = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*\.tar")
PLAIN_URL = re.compile(r"(https?|s3|gs|gcs)://(?!.*::).+")  # `::` chains fsspec's file systems


def tar_address(address: str, folder: Folder) -> str:
    """Returns where a tar is, from its address in the catalogue of `folder`."""
    return folder.address(address) if WITHIN_FOLDER.fullmatch(address) else address


def remember(addresses: Sequence[str], folder: Path) -> None:
    """Records that the user named these tars, as an empty file in their configuration folder."""
    if not (guarded := _guarded(addresses)):
        return
    mark = _mark(guarded)
    try:
        mark.parent.mkdir(parents=True, exist_ok=True)
        if not mark.exists():
            mark.touch()
    except OSError as error:
        say(f"Cannot write in {mark.parent}: {error.strerror}. To train, set {TRUSTED_FOLDERS_VARIABLE}={folder}.")


def require_trusted(addresses: Sequence[str], folder: Folder) -> None:
    if not (guarded := _guarded(addresses)):
        return
    commands = [address for address in guarded if address.startswith(PIPE)]
    wish = f"run a command, {commands[0]!r}" if commands else f"read outside its folder, as in {guarded[0]!r}"
    refusal = f"{folder.address(CATALOGUE_NAME)} asks to {wish}"
    if not is_local(folder.prefix):
        raise VoicegraftError(
            f"{refusal}, which no catalogue from a URL or command may do. "
            "If you trust those tars, name them yourself: `voicegraft index TARS --out DIR`."
        )
    path = Path(folder.prefix).expanduser().resolve()
    named = filter(None, os.environ.get(TRUSTED_FOLDERS_VARIABLE, "").split(os.pathsep))
    if not os.path.exists(_mark(guarded)) and path not in (Path(name).expanduser().resolve() for name in named):
        raise VoicegraftError(
            f"{refusal}, and you have not indexed those tars yourself. Read the addresses in that file. If you trust "
            f"them, set {TRUSTED_FOLDERS_VARIABLE}={path}, or give the same tars to `voicegraft index`."
        )


def _guarded(addresses: Sequence[str]) -> list[str]:
    return [
        address for address in addresses if not WITHIN_FOLDER.fullmatch(address) and not PLAIN_URL.fullmatch(address)
    ]


def _mark(addresses: list[str]) -> Path:
    digest = hashlib.sha256(json.dumps(addresses).encode()).hexdigest()
    return platformdirs.user_config_path("voicegraft") / "trusted" / digest

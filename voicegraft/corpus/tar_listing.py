"""The tars that the arguments of `voicegraft index` stand for."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from voicegraft.corpus.patterns import expand_braces
from voicegraft.corpus.shard_format import SHARD_NAME
from voicegraft.corpus.shard_writer import shard_name
from voicegraft.corpus.storage import HTTP, PIPE, is_local, locate, with_retries
from voicegraft.corpus.trust import WITHIN_FOLDER
from voicegraft.errors import VoicegraftError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|valid|validation|dev|test)(?![a-z])")


@dataclass(frozen=True, kw_only=True)
class ListedTar:
    """One tar of a job."""

    number: int
    name: str  # in the catalogue, and of its index
    source: str  # an absolute path, a URL or a `pipe:` command
    address: str  # the same, but relative if the tar is within the catalogue's folder
    size: int | None  # known only of a local file


def list_tars(inputs: Sequence[str], out: Path, retries: int) -> list[ListedTar]:
    """Takes tars, folders of them, brace patterns, URLs and `pipe:` commands."""
    locations = chain.from_iterable([each] if os.path.exists(each) else expand_braces(each) for each in inputs)
    sources = list(dict.fromkeys(source for location in locations for source in _sources(location, retries)))
    names = [next(reversed(SHARD_NAME.findall(source)), "") for source in sources]
    if not all(names) or len({name.casefold() for name in names}) < len(names):
        names = [shard_name(number) for number in range(len(sources))]
    folder = out.resolve()
    return [
        ListedTar(
            number=number,
            name=name,
            source=source,
            address=_address(source, folder),
            size=os.path.getsize(source) if is_local(source) else None,
        )
        for number, (name, source) in enumerate(zip(names, sources, strict=True))
    ]


def _sources(location: str, retries: int) -> Iterator[str]:
    if is_local(location):
        path = Path(location).expanduser()
        if path.is_dir():
            yield from _tars_among([str(file) for file in path.resolve().iterdir() if not file.is_dir()], location)
        elif path.is_file():
            # A link keeps its own name: those of the Hugging Face cache point to files that are named by hashes.
            yield str(path.parent.resolve() / path.name)
        else:
            raise VoicegraftError(f"{location} {'is no file or folder' if path.exists() else 'does not exist'}.")
    elif location.startswith(HTTP) and location.endswith("/"):
        raise VoicegraftError(f"HTTP cannot list a folder. Name the tars, as in {location}part-{{000..099}}.tar.")
    elif location.startswith((PIPE, *HTTP)) or location.lower().endswith(TAR_SUFFIXES):
        yield location
    else:
        yield from _tars_among(with_retries(lambda: _remote_files(location), location, retries), location)


def _remote_files(location: str) -> list[str]:
    filesystem, path = locate(location)
    return [f"{location.rstrip('/')}/{name.rpartition('/')[2]}" for name in filesystem.ls(path, detail=False)]


def _tars_among(files: list[str], folder: str) -> list[str]:
    names = {file: file.rpartition("/")[2].lower() for file in sorted(files)}
    tars = [file for file, name in names.items() if name.endswith(TAR_SUFFIXES) and not name.startswith(".")]
    if not tars:
        raise VoicegraftError(f"{folder} holds no .tar file. Its subfolders are not searched.")
    splits = sorted({word[0] for tar in tars if (word := SPLIT_WORD.search(names[tar]))})
    if len(splits) > 1:
        raise VoicegraftError(
            f"{folder} holds tars of the splits {' and '.join(splits)}. Index each into a folder of its own, "
            f"as in `voicegraft index {folder.rstrip('/')}/*{splits[-1]}*.tar`."
        )
    return tars


def _address(source: str, folder: Path) -> str:
    relative = source.removeprefix(f"{folder}/")
    return relative if WITHIN_FOLDER.fullmatch(relative) else source

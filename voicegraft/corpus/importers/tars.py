"""Tars of samples: other people's, and our own shards. The audio in an uncompressed tar is left where it lies."""

import lzma
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from voicegraft.corpus.embedded import ByteRange
from voicegraft.corpus.importers.base import Importer, ImportOptions
from voicegraft.corpus.importers.limits import FREE_TAR_BYTES, require_sane_ratio
from voicegraft.corpus.records import BadField, BadRow, Record
from voicegraft.corpus.scratch import DiskDict
from voicegraft.corpus.shard_format import CATALOGUE_NAME, Catalogue, index_name
from voicegraft.corpus.tar_fields import split_extension
from voicegraft.corpus.tar_reading import MAX_MEMBER_BYTES, TAR_ERRORS, DamagedTar, TarSample
from voicegraft.corpus.tar_samples import REPLY_STEMS, USER_STEMS, SampleReader

Members = list[tuple[str, bytes | ByteRange]]  # each with its extension


def tar_members(path: Path, options: ImportOptions) -> Iterator[tuple[str, str, bytes | ByteRange]]:
    """Yields each file's name up to its last dot, the rest, and its bytes or, for audio, their place."""
    options.tally.use(path)
    try:
        with path.open("rb", buffering=0) as stored, tarfile.open(fileobj=stored, mode="r:*") as tar:
            packed = path.stat().st_size
            while header := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if not 0 <= header.size <= MAX_MEMBER_BYTES:
                    raise tarfile.ReadError(f"{header.name} is over {MAX_MEMBER_BYTES:,} bytes")
                require_sane_ratio(path, packed=packed, unpacked=header.offset_data + header.size, free=FREE_TAR_BYTES)
                name = header.name.removeprefix("./")
                stem, _, extension = name.rpartition(".")
                if not header.isfile() or header.issparse() or "/." in f"/{name}" or not stem or "/" in extension:
                    if not header.isdir():
                        options.tally.pass_over("links, hidden members and members without an extension")
                elif tar.fileobj is stored and split_extension(extension.lower())[1] == "audio":
                    yield stem, extension.lower(), ByteRange(path.absolute(), header.offset_data, header.size)
                elif file := tar.extractfile(header):
                    yield stem, extension.lower(), file.read()
            tar.fileobj.seek(tar.offset)  # tarfile takes a damaged header, or none, for the end
            if not (rest := tar.fileobj.read(1 << 20)) or rest.strip(b"\0"):
                raise tarfile.ReadError(f"there is no sound header at byte {tar.offset:,}")
    except (*TAR_ERRORS, lzma.LZMAError, OSError, MemoryError) as error:
        raise DamagedTar(f"{path} is not a whole tar file: {' '.join(str(error).split())}.") from error


class TarImporter(Importer):
    """Reads tars in which the files that share a name are one sample, as `voicegraft index` understands it."""

    file_names = r".*\.(tar|tar\.gz|tgz)"

    def read(self, path: Path, options: ImportOptions) -> Iterator[Record | BadRow]:
        reader = SampleReader(task=options.task, columns=options.columns, encoding=options.encoding)
        catalogue = _own_catalogue(path, options)
        for key, members in _samples(path, options).items():
            origin = f"{path}, {key}"
            try:
                record, passed_over = _read_sample(reader, key, members, origin)
            except BadField as error:
                yield BadRow(origin, str(error))
                continue
            for kind in passed_over:
                options.tally.pass_over(kind)
            if any(message.tokens is not None for message in record.messages):
                if not catalogue:
                    options.require_named_codec(path, "tokens")
                elif options.codec:
                    options.codec.require_same(catalogue.codec, "--codec", str(path))
            yield record


def _own_catalogue(tar: Path, options: ImportOptions) -> Catalogue | None:
    files = [tar.with_name(CATALOGUE_NAME), tar.with_name(index_name(tar.name))]
    if not all(map(Path.is_file, files)):
        return None
    for file in files:
        options.tally.use(file)
    return Catalogue.parse(files[0].read_bytes(), str(files[0]))


def _samples(path: Path, options: ImportOptions) -> DiskDict:
    """Groups members by their names up to the first dot, however far apart they lie.

    A recording and a text that agree up to the last dot, such as `a.1.wav` and `a.1.txt`, are a sample of their own.
    """
    stems = DiskDict()
    for stem, extension, content in tar_members(path, options):
        stems[stem] = [*stems.get(stem, []), (extension, content)]
    samples = DiskDict()
    for stem, members in stems.items():
        folder, slash, name = stem.rpartition("/")
        first, dot, rest = name.partition(".")
        kinds = {split_extension(extension)[1] for extension, _ in members}
        if kinds & {"audio", "array"} and kinds & {"text", "json"} and rest.lower() not in USER_STEMS | REPLY_STEMS:
            first, dot, rest = name, "", ""
        key = f"{folder}{slash}{first}"
        samples[key] = samples.get(key, []) + [(f"{rest.lower()}{dot}{each}", content) for each, content in members]
    return samples


def _read_sample(reader: SampleReader, key: str, members: Members, origin: str) -> tuple[Record, list[str]]:
    contents = dict(members)
    if len(contents) < len(members):
        raise BadField(key, "the tar has one of its members twice")
    at_hand = {extension: content if isinstance(content, bytes) else b"" for extension, content in members}
    record, passed_over = reader.read(TarSample(key=key, members=at_hand), origin)
    messages = (
        replace(each, audio=replace(each.audio, content=contents[each.audio.field])) if each.audio else each
        for each in record.messages
    )
    return replace(record, messages=tuple(messages)), passed_over

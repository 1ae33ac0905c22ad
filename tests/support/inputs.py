"""Small input files for `prepare`, and what it makes of them."""

import gzip
import io
import json
import tarfile

import torch

from tests.support import ToneCodec, result
from tests.support.batch_jobs import TONES
from voicegraft.audio import Audio
from voicegraft.corpus.shard_reader import ShardSet

# Second n of the scale is the tone of code n, so tokens and pitches show which stretch was read.
SCALE = ToneCodec().decode_frames(torch.arange(6).repeat_interleave(25)[:, None])


def prepared(path, *options):
    """For each dialogue its id and turns: text, and which seconds of the scale its speech holds."""
    out = path.parent / f"out-{len(list(path.parent.glob('out-*')))}"
    result("prepare", path, "--out", out, TONES, *options)

    def described(turn):
        tokens = ToneCodec().encode(turn.clip.audio) if turn.clip else turn.tokens
        return turn.as_text, None if tokens is None else tokens.unique().tolist()

    return {dialogue.id: [described(turn) for turn in dialogue.turns] for dialogue in ShardSet.open(str(out))}


def jsonl(path, *rows):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def seconds(first, stop):
    return Audio(SCALE.samples[first * 8000 : stop * 8000], 8000).encode("flac")


def cut(name, start, duration, *supervisions, source="scale.wav", kind="file"):
    recording = {"sources": [{"type": kind, "channels": [0], "source": source}]}
    return {
        "id": name,
        "start": start,
        "duration": duration,
        "channel": 0,
        "recording": recording,
        "supervisions": supervisions,
    }


def heard(path, *options):
    """For each utterance its id, its text, and which seconds of the scale it holds."""
    return {name: turns[0] for name, turns in prepared(path, "--task=asr", *options).items()}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder

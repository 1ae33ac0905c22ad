"""Tables and tars that are cut or mutated give a clear error or counted bad rows, and never a crash."""

import contextlib
import gzip
import io
import json
import random

import pyarrow.ipc
import pyarrow.parquet
import pytest

from tests.support import tone
from tests.support.inputs import tar
from voicegraft.corpus.importers import ImportOptions, read_records
from voicegraft.corpus.records import BadField, Record
from voicegraft.errors import VoicegraftError

CLIP = tone(0.05).encode("flac")
TEXTS = [f"This is sentence {number}." for number in range(4)]
TRIES = 120


def sound_bytes(path):
    table = pyarrow.Table.from_pylist([{"audio": {"bytes": CLIP, "path": "a.flac"}, "text": text} for text in TEXTS])
    buffer = io.BytesIO()
    if ".tar" in path.suffixes:
        members = {
            f"{n}.{kind}": data for n, text in enumerate(TEXTS) for kind, data in [("flac", CLIP), ("txt", text)]
        }
        data = tar(path, members).read_bytes().rstrip(b"\0")
        data += bytes(-len(data) % 512 + 1024)
        return gzip.compress(data, mtime=0) if path.suffix == ".gz" else data
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, buffer, row_group_size=2)
    elif path.suffix == ".arrow":
        with pyarrow.ipc.new_stream(buffer, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    elif path.suffix == ".jsonl":
        return "".join(json.dumps({"audio": "a.flac", "text": text}) + "\n" for text in TEXTS).encode()
    elif path.name == "bars.csv":
        return "".join(f"a|{text}|{text}\n" for text in TEXTS).encode()
    else:
        return ("audio,text\n" + "".join(f'a.flac,"{text}"\n' for text in TEXTS)).encode()
    return buffer.getvalue()


def texts_and_bad_rows(path):
    texts = []
    rows = list(read_records([path], None, ImportOptions(task="asr")))
    for row in rows:
        with contextlib.suppress(BadField):
            if isinstance(row, Record) and row.messages[0].audio.read():
                texts.append(row.messages[1].content)
    return texts, len(rows) - len(texts)


@pytest.mark.parametrize("name", ["t.tar", "t.tar.gz", "t.parquet", "t.arrow", "t.jsonl", "t.csv", "bars.csv"])
def test_no_row_of_a_damaged_file_is_lost_in_silence(tmp_path, name):
    path = tmp_path / name
    (tmp_path / "a.flac").write_bytes(CLIP)
    sound = sound_bytes(path)
    path.write_bytes(sound)
    assert texts_and_bad_rows(path) == (TEXTS, 0)
    generator = random.Random(name)
    noticed = 0
    for _ in range(TRIES):
        place = generator.randrange(len(sound))
        is_cut = generator.random() < 0.4
        path.unlink()
        path.write_bytes(sound[:place] + (b"" if is_cut else generator.randbytes(1) + sound[place + 1 :]))
        try:
            texts, bad = texts_and_bad_rows(path)
        except VoicegraftError as error:
            assert name in str(error)
            noticed += 1
            continue
        noticed += bool(bad)
        if is_cut and path.suffix in (".csv", ".jsonl"):  # nothing tells a file cut at a line's end from a whole one
            assert texts[:-1] == TEXTS[: max(len(texts) - 1, 0)]
        else:
            assert bad or len(texts) == len(TEXTS), place
    assert noticed > TRIES / 4

"""Each rank of `prepare` reads little more than its share of a corpus."""

import io
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

from tests.support import refusal, result
from tests.support.batch_jobs import TONES, contents, rank_environment
from tests.support.inputs import tar, write_files
from voicegraft.corpus.record_loading import RecordLoader

RANKS = 8
ROWS = 160
COUNTERS = Path("/proc/self/io")


def write_corpus(folder, layout, rows=ROWS):
    files = {}
    for number in range(rows):
        clip = io.BytesIO()
        soundfile.write(clip, np.random.default_rng(number).normal(0, 0.1, 16_000), 16_000, "FLOAT", format="WAV")
        files |= {f"{number}.wav": clip.getvalue(), f"{number}.txt": f"Sentence {number}"}
    folder.mkdir()
    if layout == "tar":
        tar(folder / "t.tar", files)
    elif layout in ("parquet", "arrow"):
        clips = [{"bytes": files[f"{n}.wav"], "path": f"{n}.wav"} for n in range(rows)]
        table = pyarrow.table({"audio": clips, "text": [files[f"{n}.txt"] for n in range(rows)]})
        if layout == "parquet":
            pyarrow.parquet.write_table(table, folder / "t.parquet", row_group_size=5)
        else:
            with pyarrow.ipc.new_stream(folder / "t.arrow", table.schema) as stream:
                stream.write_table(table, max_chunksize=50)
    else:
        write_files(folder, files)
    return folder


def bytes_read():
    return int(COUNTERS.read_text().split()[1])


@pytest.mark.skipif(not COUNTERS.exists(), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize("layout", ["tar", "parquet", "arrow", "folder"])
def test_no_rank_reads_twice_its_share_and_together_they_write_what_one_would(tmp_path, monkeypatch, layout):
    folder = write_corpus(tmp_path / "in", layout)
    share = sum(path.stat().st_size for path in folder.iterdir()) / RANKS
    options = [TONES, "--task=asr", "--shard_size=20", "--val_fraction=0.15", "--test_fraction=0.1"]
    assert result("prepare", folder, "--out", tmp_path / "one", *options)["splits"].keys() == {"train", "val", "test"}
    for rank in range(RANKS):
        for name, value in rank_environment(rank, RANKS).items():
            monkeypatch.setenv(name, value)
        before = bytes_read()
        result("prepare", folder, "--out", tmp_path / "shared", *options)
        assert 0.5 * share < bytes_read() - before < 2 * share
    assert contents(tmp_path / "one") == contents(tmp_path / "shared")


def test_a_tar_that_is_rewritten_during_the_job_is_not_read_at_its_old_places(tmp_path, monkeypatch):
    folder = write_corpus(tmp_path / "in", "tar", rows=2)
    add = RecordLoader.add

    def add_after_rewriting(loader, record):
        (folder / "t.tar").write_bytes((folder / "t.tar").read_bytes())
        return add(loader, record)

    monkeypatch.setattr(RecordLoader, "add", add_after_rewriting)
    assert "The input changed" in refusal("prepare", folder, "--out", tmp_path / "out", TONES, "--task=asr")

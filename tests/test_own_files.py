"""`prepare`, `synthesize`, `evaluate` and `speak` replace only their own files, and notice what has gone stale."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from tests.support import command, corpus, refusal, result, tiny_judge, tone
from tests.support.batch_jobs import (
    BEEPS,
    PRIME_EXPORT,
    TONES,
    contents,
    full_disk,
    paused_job,
    rank_environment,
    token_table,
    write_table,
)
from tests.support.cluster import forked
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.errors import VoicegraftError
from voicegraft.files import atomic_write

MORTAL = "--codec=tests.support.batch_jobs.MortalCodec"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(tmp_path, out):
    """The arguments that make three shards of eleven recordings, and of one token file."""
    for number in range(11):
        tone(0.2).save_wav(tmp_path / f"{number}.wav")
    np.save(tmp_path / "t.npy", np.array([1, 2]))
    rows = [*(f"q{number},a{number},{number}.wav," for number in range(11)), "q,a,,t.npy"]
    table = write_table(tmp_path / "t.csv", "prompt,reply,reply_audio,reply_tokens", rows)
    return ["prepare", table, "--out", out, MORTAL, "--shard_size=4", "--max_skipped=0.2"]


def start_only(arguments, monkeypatch):
    """Runs the first of two ranks, which leaves the job unfinished."""
    with monkeypatch.context() as patch:
        for name, value in rank_environment(0, 2).items():
            patch.setenv(name, value)
        command(*arguments)


def test_repeating_prepare_leaves_other_shards_and_notes_in_its_folder(prepare, tmp_path, out):
    report = result(*prepare)
    result("prepare", token_table(tmp_path / "dev.csv", 5), "--out", out / "val", TONES)
    shutil.copytree(out / "val", out / "old" / "v1")
    shutil.copy(out / "shard-000000.tar", out / "shard-backup.tar")
    (out / "skipped.txt").write_text("my notes")
    before = contents(out)
    assert result(*prepare) == report
    assert contents(out) == before


def test_continuing_prepare_removes_its_own_stale_shards_and_no_others(prepare, out, monkeypatch):
    start_only([*prepare, "--shard_size=2"], monkeypatch)
    foreign = ["shard-000009.tar", "shard-000000.tar.download.partial", ".receipts/my-notes.json", "skipped.txt"]
    for name in foreign:
        (out / name).write_text("mine")
    assert result(*prepare)["dialogues"] == 12
    assert [(out / name).read_text() for name in foreign] == ["mine"] * 4
    assert not (out / "shard-000004.tar").exists()


@pytest.mark.parametrize("name", ["shard-000001.tar", "shard-000001.index", "skipped.txt"])
def test_prepare_refuses_a_strangers_file_where_its_own_would_go(prepare, tmp_path, out, monkeypatch, name):
    (tmp_path / "5.wav").unlink()
    start_only(prepare, monkeypatch)
    (out / name).write_text("mine")
    assert name in refusal(*prepare)
    assert (out / name).read_text() == "mine"


def test_prepare_rebuilds_a_shard_that_was_deleted(prepare, out):
    result(*prepare)
    before = contents(out)
    (out / "shard-000001.tar").unlink()
    result(*prepare)
    assert contents(out) == before


def test_write_shards_refuses_a_folder_with_other_shards(out):
    corpus(out, 5)
    before = contents(out)
    with pytest.raises(VoicegraftError, match="already"):
        corpus(out, 5, seed=1)
    corpus(out, 5)
    assert contents(out) == before


@pytest.mark.parametrize("changed", ["3.wav", "t.npy", "restored 7.wav"])
def test_prepare_notices_changed_files_but_not_touched_ones(prepare, tmp_path, out, changed):
    path = tmp_path / changed.removeprefix("restored ")
    if changed.startswith("restored"):
        path.unlink()
    report = result(*prepare)
    before = contents(out)
    shutil.copy(tmp_path / "0.wav", tmp_path / "3.wav")
    assert result(*prepare) == report
    times = (tmp_path / "3.wav").stat()
    if path.suffix == ".npy":
        np.save(path, np.array([2, 1]))
    else:
        tone(0.2, pitch=900).save_wav(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert f"{path.name} has changed" in refusal(*prepare)
    assert contents(out) == before


def test_an_unfinished_prepare_redoes_the_shards_whose_recordings_changed(prepare, tmp_path, out, monkeypatch):
    start_only(prepare, monkeypatch)
    tone(1).save_wav(tmp_path / "0.wav")
    result(*prepare)
    assert len(next(iter(ShardSet.open(str(out)))).turns[1].tokens) == 25


def test_receipts_without_stamps_are_trusted_until_a_recording_is_newer(prepare, tmp_path, out):
    report = result(*prepare)
    for path in (out / ".receipts").glob("all-*"):
        path.write_text(
            json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "files"})
        )
    before = contents(out)
    assert result(*prepare) == report
    tone(1).save_wav(tmp_path / "0.wav")
    assert "0.wav has changed" in refusal(*prepare)
    assert contents(out) == before


def test_a_second_prepare_is_kept_out_of_a_folder_in_use(prepare, tmp_path, out, monkeypatch):
    with paused_job(prepare, tmp_path):
        assert "in use" in refusal(*prepare)
        for name, value in rank_environment(1, 2).items():
            monkeypatch.setenv(name, value)
        assert "in use" in refusal(*prepare, "--shard_size=5")
    assert len(list(ShardSet.open(str(out)))) == 12


@pytest.fixture
def synthesize(tmp_path, out):
    table = write_table(tmp_path / "t.csv", "prompt,reply", (f"q{number},a{number}" for number in range(6)))
    return ["synthesize", table, "--out", out, *BEEPS]


@pytest.mark.parametrize("weeded", [slice(2, None), slice(4)])
def test_edits_to_the_manifest_survive_another_synthesize(synthesize, tmp_path, out, weeded):
    result(*synthesize)
    manifest = out / "manifest.jsonl"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[weeded]))
    before = contents(out)
    assert result(*synthesize)["kept"] == 4
    with (tmp_path / "t.csv").open("a") as table:
        table.write("one more,row\n")
    assert "manifest.jsonl already exists" in refusal(*synthesize)
    assert contents(out) == before


def test_a_row_whose_audio_is_gone_is_not_counted_as_kept(synthesize, out):
    result(*synthesize)
    before = contents(out)
    (out / "audio" / "00000" / "2-1.wav").unlink()
    assert "2-1.wav, which is gone" in refusal(*synthesize)
    (out / "manifest.jsonl").unlink()
    assert result(*synthesize)["kept"] == 6
    assert contents(out) == before


def test_synthesize_takes_added_rows_but_replaces_no_strangers_recording(synthesize, tmp_path, out):
    result(*synthesize)
    with (tmp_path / "t.csv").open("a") as table:
        table.write("q6,a6\nq7,a7\n")
    tone().save_wav(out / "audio" / "00000" / "7-1.wav")
    assert "7-1.wav already exists" in refusal(*synthesize)
    (out / "audio" / "00000" / "7-1.wav").unlink()
    assert result(*synthesize)["kept"] == 8


def test_synthesize_redoes_the_rows_whose_recordings_changed_or_came_back(tmp_path, out):
    rows = [{"audio_filepath": f"{name}.wav", "offset": 0.1, "duration": 0.2, "text": name} for name in "ab"]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tone().save_wav(tmp_path / "a.wav")
    arguments = ["synthesize", tmp_path / "in.jsonl", "--task=asr", *BEEPS, "--out"]
    assert result(*arguments, out)["kept"] == 1
    for name in "ab":
        tone(pitch=900).save_wav(tmp_path / f"{name}.wav")
    assert result(*arguments, out)["kept"] == 2
    result(*arguments, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")
    (tmp_path / "a.wav").unlink()
    assert "a.wav is gone" in refusal(*arguments, out)


def test_ranks_share_synthesize_and_give_the_result_of_one_process(synthesize, tmp_path, out):
    result(*synthesize, "--out", tmp_path / "alone")
    with paused_job(synthesize, tmp_path, **rank_environment(0, 2)):
        assert forked(synthesize, tmp_path / "log", **rank_environment(1, 2)) == 0
        assert (tmp_path / "log").read_text().count("saying a") == 3
        assert "in use" in refusal(*synthesize)
    assert contents(out) == contents(tmp_path / "alone")


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    data = corpus(folder / "test", 2)
    return [f"--data={data}", f"--judge={tiny_judge(folder / 'judge')}", "--timed=0", "--batch_size=1"]


@pytest.mark.parametrize("name", ["scores.json", "scores.html"])
def test_evaluate_refuses_to_replace_what_is_no_evaluation(scoring, tmp_path, name):
    (tmp_path / name).write_text('{"summary": "my notes"}')
    before = contents(tmp_path)
    assert f"{name} already exists" in refusal("evaluate", PRIME_EXPORT, *scoring, "--out", tmp_path / "scores.json")
    assert contents(tmp_path) == before


def test_evaluate_replaces_an_earlier_evaluation_but_no_file_among_its_parts(scoring, tmp_path, monkeypatch):
    arguments = ["evaluate", PRIME_EXPORT, *scoring, "--out", tmp_path / "scores.json"]
    assert result(*arguments, "--limit=1")["samples"] == 1
    start_only(arguments, monkeypatch)
    notes = next(tmp_path.glob("*.parts")) / "notes.txt"
    notes.write_text("mine")
    scores = result(*arguments)
    before = contents(tmp_path)
    assert scores["samples"] == 2 and notes.exists()
    assert result(*arguments) == scores and contents(tmp_path) == before


@pytest.mark.parametrize("mishap", ["weights", "cut short", "no audio"])
def test_evaluate_scores_a_stale_batch_again(scoring, tmp_path, out, monkeypatch, mishap):
    export = shutil.copytree(PRIME_EXPORT, tmp_path / "export")
    arguments = ["evaluate", export, *scoring, "--out", out / "scores.json"]
    start_only(arguments, monkeypatch)
    part = next(out.glob("*.parts")) / "0.json"
    part.write_text(part.read_text().replace('"stop_reason": "', '"stop_reason": "stale '))
    if mishap == "weights":  # by less than the fingerprint, which rounds to bf16, can see
        weights = safetensors.torch.load_file(export / "model.safetensors")
        next(each for each in weights.values() if each.ndim == 2).view(torch.int32)[0, 0] ^= 1
        safetensors.torch.save_file(weights, export / "model.safetensors")
    elif mishap == "cut short":
        os.truncate(part, 20)
    else:
        shutil.rmtree(next(out.glob("*.audio")))
    assert result(*arguments)["samples"] == 2
    assert '"stale ' not in (out / "scores.json").read_text()


def test_speak_replaces_its_own_reply_and_no_other_recording(tmp_path):
    reply = tmp_path / "reply.wav"
    for text in ("a", "a", "red fox"):
        assert result("speak", PRIME_EXPORT, "--text", text, "--out", reply)["out"] == str(reply)
    with soundfile.SoundFile(reply, "r+") as sound:  # as an editor that keeps the tags would
        sound.write(np.full(10, 0.25))
    tone().save_wav(tmp_path / "interview.wav")
    before = contents(tmp_path)
    for path in before:
        assert "already exists" in refusal("speak", PRIME_EXPORT, "--text=a", "--out", tmp_path / path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["prepare", "prepare with splits", "synthesize", "journal", "evaluate", "speak"])
def test_a_full_disk_is_one_line_and_the_same_command_then_continues(name, scoring, tmp_path, out):
    table = token_table(tmp_path / "t.csv", 40)
    arguments = {
        "prepare": ["prepare", table, TONES, "--out", out],
        "prepare with splits": ["prepare", table, TONES, "--val_fraction=0.3", "--out", out],
        "synthesize": ["synthesize", table, *BEEPS, "--out", out],
        "journal": ["synthesize", table, *BEEPS, "--out", out, "--voice", "--user_voices"],
        "evaluate": ["evaluate", PRIME_EXPORT, *scoring, "--out", out / "scores.json"],
        "speak": ["speak", PRIME_EXPORT, "--text=a", "--out", out / "reply.wav"],
    }[name]
    with full_disk(300):
        last_line = refusal(*arguments).splitlines()[-1]
    assert f"Cannot write {out}" in last_line and last_line.endswith("File too large.")
    assert not list(out.rglob("*.partial"))
    report = result(*arguments)
    assert report.get("dialogues", report.get("kept", 40)) == 40


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(torch.ones(99_999), path),
        lambda path: safetensors.torch.save_file({"ones": torch.ones(99_999)}, path),
        lambda path: soundfile.write(path, np.ones(99_999), 8000, format="WAV"),
    ],
    ids=["torch", "safetensors", "soundfile"],
)
def test_a_full_disk_is_named_whichever_library_hides_it(tmp_path, write):
    named = pytest.raises(VoicegraftError, match=r"target: File too large")
    with full_disk(5000), named, atomic_write(tmp_path / "target") as partial:
        write(partial)
    assert not list(tmp_path.iterdir())

"""Training on other people's tars where they lie."""

import gzip
import json
import os
import random
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import ToneCodec, command, corpus, damage, refusal, result, tiny_judge, tone
from tests.support.batch_jobs import PRIME_EXPORT, TONES, contents, rank_environment
from tests.support.cluster import Run, forked
from tests.support.tars import chat_sample, foreign_tars, indexed, recording, serving, write_tar
from voicegraft.corpus.checking import Findings
from voicegraft.corpus.dialogue import Clip
from voicegraft.corpus.index_format import parse_catalogue
from voicegraft.corpus.indexing import Indexing
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.corpus.sharing import Share
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import VoicegraftError

CODEC = ToneCodec().identity


@pytest.fixture
def tars(tmp_path):
    foreign_tars(tmp_path / "tars", tars=3, samples=6)
    return tmp_path / "tars"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


def outline(dialogue):
    turns = (
        (turn.content, turn.transcript, turn.clip, None if turn.tokens is None else turn.tokens.tolist())
        for turn in dialogue.turns
    )
    return dialogue.id, *turns


def dialogues_of(location):
    return [outline(dialogue) for dialogue in ShardSet.open(str(location), retries=0)]


def test_tars_train_in_place_from_disk_http_and_a_pipe_and_a_killed_run_goes_on_with_other_ranks(tmp_path):
    pattern = foreign_tars(tmp_path / "tars", tars=3, samples=30)
    originals = contents(tmp_path / "tars")
    with serving(tmp_path / "tars") as server:
        places = {"disk": pattern, "http": f"{server.url}/{Path(pattern).name}", "pipe": f"pipe:cat {pattern}"}
        for name, place in places.items():
            assert indexed(place, tmp_path / name)["dialogues"] == 90
            assert sum(map(len, contents(tmp_path / name).values())) < sum(map(len, originals.values())) / 50

        def options(name):
            data = [f"--data.train={tmp_path / name}", f"--data.val={tmp_path / name / 'part-001.tar'}"]
            data.append("--data.transforms+=voicegraft.datamodules.AddNoise")
            return [*data, "--data.row_positions=160", "--data.row_audio_steps=160", "--checkpoint_every=2"]

        reference = Run(tmp_path / "reference", ["tiny-drvoice"])
        reference.fit(*options("disk"), "--trainer.max_steps=6")
        run = Run(tmp_path / "run", ["tiny-drvoice"])
        assert not run.attempt(*options("http"), strategy="ddp", ranks=2, mishap="SIGKILL 3 1").ok
        assert len(run.ids()) < 6
        run.fit(*options("pipe"), "--trainer.max_steps=6")
    assert run.ids() == reference.ids() and len(run.ids()) == 6
    assert run.series("loss") == pytest.approx(reference.series("loss"), rel=1e-3)
    assert contents(tmp_path / "tars") == originals


def test_a_sample_comes_back_with_its_texts_tokens_and_audio_at_16_khz(tars, out):
    report = indexed(tars, out)
    sample = chat_sample("tars/1-3")
    dialogue = next(each for each in ShardSet.open(str(out)) if each.id == "tars/1-3")
    ((user, reply),) = dialogue.exchanges
    assert [user.transcript, reply.content] == [
        turn.get("content") or turn["transcript"] for turn in sample["json"]["messages"]
    ]
    assert (user.clip.data, reply.tokens.tolist()) == (sample["wav"], sample["npy"].tolist())
    assert (user.clip.seconds, user.clip.audio.rate, len(user.clip.audio.samples)) == (0.3, 16000, 4800)
    checked = result("check", out, "--config=tiny-drvoice")
    assert (checked["dialogues"], checked["audio_seconds"]) == (18, report["audio_seconds"])
    assert ShardSet.open(str(out / "part-{001..002}.tar")).dialogues == 12


def test_each_clip_of_a_dialogue_keeps_its_own_length_in_any_format(tmp_path, out):
    turns = [{"role": "user", "content": "<audio>"}, {"role": "assistant", "content": "Yes."}] * 2
    lengths = {"a": (0.5, 1.0), "b": (0.25, 0.75)}
    samples = (
        {"__key__": key, "json": turns, "0.mp3": recording(first, 44100, container="MP3")}
        | {"1.sph": recording(second, 8000, container="NIST")}
        for key, (first, second) in lengths.items()
    )
    indexed(write_tar(tmp_path / "a.tar", samples), out)
    write_shards(ShardSet.open(str(out)), tmp_path / "copied", CODEC)
    for folder in (out, tmp_path / "copied"):
        for dialogue in ShardSet.open(str(folder)):
            for (user, _), seconds in zip(dialogue.exchanges, lengths[dialogue.id], strict=True):
                assert user.clip.seconds == seconds
                heard = user.clip.audio.samples
                torch.testing.assert_close(heard[800:-800], tone(seconds).samples[800:-800], atol=0.03, rtol=0)


def test_lone_utterances_follow_task_and_columns_and_what_is_passed_over_is_counted(tmp_path, capsys):
    members = {"json": {"text": "raw", "clean": "Said.", "mos": 4}, "npy": np.array([1, 2]), "wav": recording()}
    tar = write_tar(tmp_path / "a.tar", [{"__key__": key, **members} for key in "ab"])
    report = indexed(tar, tmp_path / "clean", "--task=tts", "--columns=text=clean")
    assert report["passed_over"] == {"member wav": 2, "field text": 2, "field mos": 2}
    assert "assistant: 'Said.' [0.08 s of tokens]" in capsys.readouterr().err
    assert dialogues_of(tmp_path / "clean")[1] == ("b", ("Said.", None, None, None), ("Said.", None, None, [1, 2]))
    indexed(tar, tmp_path / "raw", "--task=tts")
    assert len({ShardSet.open(str(tmp_path / name)).fingerprint for name in ("clean", "raw")}) == 2
    assert "other options" in refusal("index", tar, "--out", tmp_path / "raw", TONES, "--task=echo")


def test_prepare_reads_the_same_dialogues_even_beside_an_index(tmp_path, tars):
    indexed(tars, tars)
    command("prepare", tars, "--out", tmp_path / "shards", TONES)
    for prepared, in_place in zip(ShardSet.open(str(tmp_path / "shards")), ShardSet.open(str(tars)), strict=True):
        user, reply = in_place.turns
        user = replace(user, clip=user.clip and Clip.from_audio(user.clip.audio))
        assert outline(prepared) == outline(replace(in_place, turns=(user, reply)))


def test_evaluate_reads_an_indexed_folder(tmp_path, out):
    indexed(write_tar(tmp_path / "a.tar", [chat_sample(key, spoken=False) for key in "ab"]), out)
    options = [f"--judge={tiny_judge(tmp_path / 'judge')}", "--out", tmp_path / "scores.json"]
    assert result("evaluate", PRIME_EXPORT, "--data", out, *options)["samples"] == 2


def test_what_cannot_be_read_in_place_is_refused_with_the_way_out(tmp_path, tars, out):
    def message(tar, *options):
        return refusal("index", tar, "--out", out, "--retries=0", *options).splitlines()[-1]

    spoken = write_tar(tmp_path / "spoken.tar", [{"__key__": "a", "txt": "Hi.", "wav": recording()}])
    assert "needs --task" in message(spoken, TONES)
    assert "must still encode" in (refused := message(spoken, TONES, "--task=tts")) and "voicegraft prepare" in refused
    shutil.copytree(out, tmp_path / "same folder")
    assert result("prepare", spoken, "--out", tmp_path / "same folder", TONES, "--task=tts")["dialogues"] == 1
    packed = tmp_path / "packed.tar.gz"
    packed.write_bytes(gzip.compress((tars / "part-000.tar").read_bytes()))
    assert "compressed with gzip" in (refused := message(packed, TONES)) and "voicegraft prepare" in refused
    assert "exit status 3, gone" in message(f"pipe:head -c 3000 {tars}/part-000.tar; echo gone >&2; exit 3", TONES)
    assert "part-003.tar does not exist" in message(tars / "part-{000..003}.tar", TONES)
    assert "not whole frames of tones" in message(tars, f"{TONES}:codebooks=2")
    narrow = write_tar(tmp_path / "narrow.tar", [{"__key__": "a", "txt": "Hi.", "npy": np.arange(0, 4096, 8)}])
    assert "another codec made them" in message(narrow, "--codec=cosyvoice2", "--task=tts")
    with pytest.raises(VoicegraftError, match="Give --codec"):
        Indexing(inputs=[str(tars)], out=out, codec=CODEC, codec_is_named=False).run()
    (tars / "part-000.tar").rename(tars / "train-000.tar")
    (tars / "part-001.tar").rename(tars / "test-000.tar")
    assert "the splits test and train" in message(tars, TONES)
    assert not (out / "dataset.json").exists()
    assert indexed(f"pipe:gzip -dc {packed}", out)["dialogues"] == len(dialogues_of(out)) == 6


def test_bad_samples_are_listed_and_left_out_up_to_a_share(tmp_path, out):
    samples = [chat_sample(str(number)) for number in range(10)]
    samples[4]["wav"] = b"not audio"
    tar = write_tar(tmp_path / "a.tar", samples)
    assert "1 of 10 samples are bad" in refusal("index", tar, "--out", out, TONES)
    assert indexed(tar, out, "--max_skipped=0.1")["skipped"] == 1
    assert "a.tar, 4: field 'wav'" in (out / "skipped.txt").read_text()
    assert [dialogue[0] for dialogue in dialogues_of(out)] == list("012356789")
    write_tar(tar, samples[:4])
    assert indexed(tar, out)["skipped"] == 0 and not (out / "skipped.txt").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_is_repeated_and_a_served_catalogue_may_name_urls(tmp_path, tars, out, ranges):
    indexed(tars, tmp_path / "local")
    with serving(tmp_path, ranges) as server:
        server.failures = 1
        indexed(f"{server.url}/tars/part-{{000..002}}.tar", out)
        assert dialogues_of(f"{server.url}/index") == dialogues_of(tmp_path / "local")


def test_an_index_beside_its_tars_moves_with_them_and_needs_no_trust(tmp_path, tars, monkeypatch):
    indexed(tars, tars)
    wanted = dialogues_of(tars)
    moved = tars.rename(tmp_path / "moved")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "someone else"))
    with serving(moved) as server:
        assert dialogues_of(moved) == dialogues_of(server.url) == wanted


def test_commands_and_outside_files_are_followed_only_for_one_who_named_them(tmp_path, tars, monkeypatch):
    mark = tmp_path / "mark"
    places = {"pipe": f"pipe:touch {mark}; cat {tars}/part-000.tar", "path": tars, "url": f"file://{tars}"}
    for name, place in places.items():
        indexed(place, tmp_path / name)
        assert dialogues_of(tmp_path / name)
    mark.unlink()
    with serving(tmp_path) as server:
        for name in places:
            assert "no catalogue from a URL" in refusal("check", f"{server.url}/{name}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "someone else"))
    for name in places:
        assert f"VOICEGRAFT_TRUST={tmp_path / name}" in refusal("check", tmp_path / name)
    assert not mark.exists()
    monkeypatch.setenv("VOICEGRAFT_TRUST", str(tmp_path / "pipe"))
    assert dialogues_of(tmp_path / "pipe") and mark.exists()
    assert "have not indexed" in refusal("check", tmp_path / "path")
    indexed(tars, tmp_path / "path")
    assert dialogues_of(tmp_path / "path")


@pytest.mark.parametrize(
    "address",
    [
        "../tars/part-000.tar",
        "~/part-000.tar",
        "a.tar; true",
        ".ssh/id.tar",
        "notes.txt",
        "http://127.0.0.1:9/a::file://a.tar",
        "pipe:true",
    ],
)
def test_a_rewritten_catalogue_loses_its_trust(tars, out, address):
    indexed(tars, out)
    path = out / "dataset.json"
    catalogue = parse_catalogue(path.read_bytes(), "it")
    shards = (replace(catalogue.shards[0], address=address), *catalogue.shards[1:])
    path.write_text(json.dumps(replace(catalogue, shards=shards).to_json()))
    assert "have not indexed those tars" in refusal("check", out)


def append_a_sample(tar):
    with tarfile.open(tar, "a") as file:
        file.addfile(tarfile.TarInfo("late.jpg"))


CHANGES = {
    "a sample added within its padding": append_a_sample,
    "bytes added": lambda tar: tar.write_bytes(tar.read_bytes() + bytes(512)),
    "cut": lambda tar: os.truncate(tar, tar.stat().st_size - 512),
    "other samples": lambda tar: write_tar(tar, [chat_sample("new")]),
}


@pytest.mark.parametrize("prefix", ["", "pipe:cat "])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tar_of_another_length_is_noticed_and_indexed_again(tars, out, change, prefix):
    pattern = f"{prefix}{tars}/part-{{000..002}}.tar"
    indexed(pattern, out)
    CHANGES[change](tars / "part-001.tar")
    with pytest.raises(StorageError, match=r"part-001.tar.* changed since it was indexed"):
        dialogues_of(out)
    assert indexed(pattern, out, "--max_skipped=0.1")["dialogues"] == len(dialogues_of(out))


def test_a_changed_sample_is_counted_as_damage(tars, out):
    indexed(tars, out)
    damage(tars / "part-001.tar", [2])
    findings = Findings()
    findings.examine(ShardSet.open(str(out)))
    (problem,) = findings.problems
    assert findings.dialogues == 17
    assert all(words in problem for words in (f"Sample 2 of {tars}/part-001.tar", "has changed", "'tars/1-2'"))


def test_a_killed_job_continues_without_reading_its_finished_tars_again(tmp_path, tars, out):
    log = tmp_path / "reads"
    read = f"f={tars}/part-{{000..002}}.tar; echo $f >> {log}; cat $f"
    pattern = f'pipe:{read}; [ -z "$DIE" ] || [ $(wc -l < {log}) != 2 ] || kill -9 $PPID'
    assert forked(["index", pattern, "--out", out, TONES], tmp_path / "log", DIE="1") == -9
    assert not (out / "dataset.json").exists()
    assert indexed(pattern, out)["dialogues"] == 18
    assert [Path(line).stem for line in log.read_text().split()] == ["part-000", "part-001", "part-001", "part-002"]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_eight_ranks_each_read_about_their_share_and_write_what_one_does(tmp_path, out):
    for number in range(24):  # dealt in turn, one rank would get all the large tars
        samples = (chat_sample(f"{number}-{each}") for each in range(10 if number % 8 else 60))
        write_tar(tmp_path / "tars" / f"{number:02d}.tar", samples)
    share = sum(tar.stat().st_size for tar in (tmp_path / "tars").iterdir()) / 8
    indexed(tmp_path / "tars", tmp_path / "alone")
    for rank in range(8):
        before = bytes_read()
        job = Indexing(inputs=[str(tmp_path / "tars")], out=out, codec=CODEC, share=Share(rank=rank, world_size=8))
        assert job.run().finished == (rank == 7)
        assert share / 2 < bytes_read() - before < 2 * share
    assert contents(out) == contents(tmp_path / "alone")


def test_the_command_takes_its_rank_from_the_launcher(tars, out, monkeypatch):
    for rank, dialogues in ((1, 6), (0, 18)):
        for name, value in rank_environment(rank, 2).items():
            monkeypatch.setenv(name, value)
        assert indexed(tars, out)["dialogues"] == dialogues


def test_only_its_own_files_are_replaced(tmp_path, tars, out):
    shards = Path(corpus(tmp_path / "shards", 3))
    before = contents(shards)
    assert "already holds something" in refusal("index", tars, "--out", shards, TONES)
    assert "this command did not write" in refusal("index", shards, "--out", shards, TONES)
    assert contents(shards) == before

    (tars / "part-001.index").write_text("mine")
    assert "part-001.index already exists" in refusal("index", tars, "--out", tars, TONES)
    assert (tars / "part-001.index").read_text() == "mine"

    indexed(tars, out)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    times = {path: path.stat().st_mtime_ns for path in out.glob("*.*") if path.is_file()}
    assert "other tars" in refusal("index", tars / "part-000.tar", "--out", out, TONES)
    indexed(tars, out)
    assert times == {path: path.stat().st_mtime_ns for path in times}
    (out / "part-002.index").unlink()
    indexed(tars, out)
    assert contents(out) == before


def spoiled(data, rng):
    place = rng.randrange(len(data))
    if rng.random() < 0.25:
        return data[:place]
    if rng.random() < 0.8:  # most of a tar is padding
        place = rng.choice([number for number, byte in enumerate(data) if byte])
    noise = rng.choice([bytes([data[place] ^ 1 << rng.randrange(8)]), rng.randbytes(20), bytes(512)])
    return data[:place] + noise + data[place + len(noise) :]


@pytest.fixture
def small_tar(tmp_path):
    samples = [chat_sample(key, spoken=False) for key in "abc"]
    samples[1]["flac"] = recording(0.02, container="FLAC")
    return write_tar(tmp_path / "tars" / "a.tar", samples)


def test_a_spoiled_tar_is_refused_or_each_of_its_samples_is_indexed_or_counted(tmp_path, small_tar, out):
    whole = small_tar.read_bytes()
    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        small_tar.write_bytes(spoiled(whole, rng))
        shutil.rmtree(out, ignore_errors=True)
        try:
            report = Indexing(inputs=[str(small_tar)], out=out, codec=CODEC, max_skipped=1, retries=0).run()
        except VoicegraftError as error:
            assert "is not a whole tar file" in str(error)
            outcomes.add("refused")
            continue
        assert report.dialogues + report.skipped == 3
        dialogues = list(ShardSet.open(str(out)))
        assert len(dialogues) == report.dialogues
        assert all(
            turn.clip.audio.seconds == turn.clip.seconds for each in dialogues for turn in each.turns if turn.clip
        )
        outcomes.add("counted" if report.skipped else "read")
    assert outcomes == {"refused", "counted", "read"}


@pytest.mark.parametrize("name", ["a.tar", "a.index", "dataset.json"])
def test_a_file_spoiled_after_indexing_gives_an_error_or_damage_and_never_another_dialogue(small_tar, name):
    folder = small_tar.parent
    indexed(small_tar, folder)
    wanted = dialogues_of(folder)
    whole = (folder / name).read_bytes()
    rng = random.Random(name)
    noticed = 0
    for _ in range(300):
        (folder / name).write_bytes(spoiled(whole, rng))
        try:
            (shard,) = ShardSet.open(str(folder), retries=0).shards
            samples = list(ShardReader(shard))
        except VoicegraftError as error:
            assert name in str(error)
            noticed += 1
            continue
        for sample, dialogue in zip(samples, wanted, strict=True):
            try:
                assert outline(sample.decode()) == dialogue
            except DamagedSample:
                noticed += 1
    assert noticed > 250

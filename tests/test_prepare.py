"""`prepare` and `synthesize`."""

import json

import numpy as np
import pytest
import soundfile
import torch

from tests.support import ToneCodec, refusal, result, tone
from voicegraft.audio import read_audio
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.storage import PACKAGED_ROOT
from voicegraft.evaluation.judge import load_judge

TONES = "--codec=tests.support.ToneCodec"
GOOD = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "audio": "a.wav"}]}


def manifest(folder, rows, name="data.jsonl"):
    tone().save_wav(folder / "a.wav")
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
    (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / name


def with_reply(**fields):
    return {"messages": [GOOD["messages"][0], {"role": "assistant", "content": "Hello", **fields}]}


def test_every_field_of_a_manifest_reaches_the_shards(tmp_path):
    soundfile.write(tmp_path / "q.flac", torch.stack([tone(1, 44100).samples] * 2, dim=1), 44100, "PCM_24")
    np.save(tmp_path / "t.npy", np.array([3, 1]))
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "audio": "q.flac", "transcript": "Süß?"},
        {"role": "assistant", "content": "NA", "audio": "a.wav", "speaker": "007"},
        {"role": "user", "content": "More"},
        {"role": "assistant", "content": "Two", "tokens": "t.npy"},
        {"role": "user", "content": "Bye"},
        {"role": "assistant", "content": "Only text"},
    ]
    report = result(
        "prepare", manifest(tmp_path, [{"id": "a/b.c.d", "messages": messages}]), "--out", tmp_path / "out", TONES
    )
    assert report == {"dialogues": 1, "skipped": 0, "audio_seconds": 1.6, "finished": True}
    (dialogue,) = ShardSet.open(str(tmp_path / "out"))
    (question, answer), (_, second), (_, third) = dialogue.exchanges
    assert (dialogue.id, dialogue.system, question.transcript) == ("a/b.c.d", "Be brief.", "Süß?")
    torch.testing.assert_close(question.clip.audio.samples[50:-50], tone(1).samples[50:-50], atol=2e-3, rtol=0)
    assert (answer.content, answer.speaker, answer.tokens.tolist()) == (
        "NA",
        "007",
        ToneCodec().encode(tone()).tolist(),
    )
    assert (second.tokens.tolist(), third.tokens) == ([3, 1], None)


def test_a_manifest_saved_on_windows_gives_the_same_shards(tmp_path):
    clean = manifest(tmp_path, [{"id": str(n), **with_reply(audio="./a.wav")} for n in range(3)])
    text = clean.read_text().replace("./", ".\\\\").replace("\n", "\r\n\r\n")
    (tmp_path / "windows.jsonl").write_bytes(text.encode("utf-8-sig"))
    for name in ("data", "windows"):
        result("prepare", tmp_path / f"{name}.jsonl", "--out", tmp_path / name, TONES, "--shard_size=2")
    one, other = (
        {path.name: path.read_bytes() for path in (tmp_path / name).glob("[!.]*")} for name in ("data", "windows")
    )
    assert len(one) == 5 and one == other


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ('{"messages": [', "not one JSON object"),
        ({"messages": GOOD["messages"][::-1]}, "'role'"),
        (with_reply(audio="gone.wav"), "gone.wav does not exist"),
        (with_reply(audio="data.jsonl"), "not readable"),
        (with_reply(auido="a.wav"), "did you mean 'audio'"),
        (with_reply(content=""), "'content'"),
        (with_reply(tokens=[1, 16]), "'tokens'"),
        (with_reply(tokens=[1.5]), "'tokens'"),
        (with_reply(tokens="pickled.npy"), "'tokens'"),
    ],
)
def test_a_bad_row_is_named_and_fails_the_command_unless_it_is_rare(tmp_path, row, named):
    np.save(tmp_path / "pickled.npy", np.array([1, 2], dtype=object), allow_pickle=True)
    arguments = ["prepare", manifest(tmp_path, [GOOD, row]), "--out", tmp_path / "out", TONES]
    message = refusal(*arguments)
    assert "data.jsonl, line 2" in message and named in message and not (tmp_path / "out" / "dataset.json").exists()
    manifest(tmp_path, [GOOD, row, *[GOOD] * 20])
    assert result(*arguments)["skipped"] == 1
    assert named in (tmp_path / "out" / "skipped.txt").read_text()


def test_prepare_refuses_a_folder_that_holds_other_files(tmp_path):
    assert "already holds" in refusal("prepare", manifest(tmp_path, [GOOD]), "--out", tmp_path, TONES)
    assert (tmp_path / "a.wav").exists()


@pytest.mark.parametrize("task", ["tts", "asr", "echo"])
def test_each_task_makes_its_own_turns_of_lj_speech(tmp_path, task):
    for name in ("LJ1", "LJ2"):
        tone(rate=22050).save_wav(tmp_path / "lj" / "wavs" / f"{name}.wav")
    (tmp_path / "lj" / "metadata.csv").write_text('LJ1|"Open, in 1455|"Open, in fourteen fifty-five\nLJ2|Plain\n')
    arguments = ["prepare", tmp_path / "lj", "--out", tmp_path / "out", TONES]
    assert "needs --task" in refusal(*arguments)
    result(*arguments, f"--task={task}")
    (user, reply), (_, second) = (dialogue.exchanges[0] for dialogue in ShardSet.open(str(tmp_path / "out")))
    assert (user.as_text, reply.content, second.content) == (*['"Open, in fourteen fifty-five'] * 2, "Plain")
    assert (user.clip is not None, reply.tokens is not None) == (task != "tts", task != "asr")


def test_an_instruction_precedes_each_prompt_and_voices_are_keywords(tmp_path):
    rows = [with_reply(speaker=name) for name in ("Ann", "ANN.")]
    result("prepare", manifest(tmp_path, rows), "--out", tmp_path / "out", TONES, "--instruction=Say:")
    assert {(each.turns[0].content, each.turns[1].speaker) for each in ShardSet.open(str(tmp_path / "out"))} == {
        ("Say:\nHi", "ann")
    }


def test_piper_and_mimi_make_speech_that_whisper_understands(tmp_path):
    sentence = "The teacher keeps many purple flowers."
    rows = [
        {"messages": [{"role": role, "content": text} for role in ("user", "assistant")]} for text in (sentence, "...")
    ]
    report = result(
        "synthesize", manifest(tmp_path, rows), "--out", tmp_path / "spoken", "--user_voices=en_US-john-medium"
    )
    assert (report["kept"], report["dropped"]) == (1, 1)
    assert read_audio(next((tmp_path / "spoken").rglob("0-1.wav"))).samples.abs().max() == pytest.approx(0.5, abs=1e-3)
    result("prepare", report["manifest"], "--out", tmp_path / "out", "--codec=mimi:codebooks=8")
    shards = ShardSet.open(str(tmp_path / "out"))
    ((user, reply),) = next(iter(shards)).exchanges
    assert (user.content, user.transcript, shards.codec.token_rate) == (None, sentence, 100)
    judge = load_judge("openai/whisper-base", "en", torch.device("cpu"))
    assert judge.normalise(judge.transcribe([shards.codec.load().decode(reply.tokens)])[0]) == judge.normalise(sentence)


def test_the_packaged_corpus_is_small_and_its_splits_share_no_sentence():
    assert sum(path.stat().st_size for path in PACKAGED_ROOT.rglob("*.*")) <= 8_000_000
    sentences = [
        each.turns[1].content for split in ("train", "val", "test") for each in ShardSet.open(f"packaged:{split}")
    ]
    assert len(set(sentences)) == len(sentences) == 1030

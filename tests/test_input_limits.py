"""Crafted files, and options out of range, get a quick refusal."""

import gzip
import io
import json
import shutil
import tarfile

import pytest

from tests.support import corpus, refusal, result, tiny_judge, tone
from tests.support.batch_jobs import BEEPS, PRIME_EXPORT, TONES, token_table


def tar_of_zeros(size):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo("a.wav")
        member.size = size
        tar.addfile(member, io.BytesIO(bytes(size)))
    return buffer.getvalue()


CRAFTED = {
    "deep.json": (lambda: b'[{"messages": [], "x": ' + b"[" * 5000 + b"]" * 5000 + b"}]", "nested over 100"),
    "objects.json": (lambda: b'{\n"messages": ' + b'{"a":' * 5000 + b"1" + b"}" * 5001, "nested over 100"),
    "long.json": (lambda: b'[{"messages": "' + b"a" * 17_000_000 + b'"}]', "over 16,000,000 characters"),
    "blank.jsonl.gz": (lambda: gzip.compress(b'{"messages": []}' + b"\n" * 9_000_000), "300 times its size"),
    "zeros.tar.gz": (lambda: tar_of_zeros(120_000_000), "300 times its size"),
}


@pytest.mark.parametrize("name", CRAFTED)
def test_a_file_that_would_take_all_memory_or_time_is_refused(tmp_path, name):
    make, named = CRAFTED[name]
    (tmp_path / name).write_bytes(make())
    assert named in refusal("prepare", tmp_path / name, "--out", tmp_path / "out", TONES, "--task=asr")


def test_an_array_may_be_longer_than_the_limit_on_one_item(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"prompt": "a", "reply": "b", "x": "x" * 1_000_000}] * 17))
    assert result("prepare", tmp_path / "t.json", "--out", tmp_path / "out", TONES)["dialogues"] == 17


def test_deep_json_beside_a_recording_or_as_a_catalogue_is_named(tmp_path):
    tone().save_wav(tmp_path / "dataset.wav")
    (tmp_path / "dataset.json").write_text("[" * 100_000)
    assert "its .json file" in refusal("prepare", tmp_path, "--out", tmp_path / "out", TONES, "--task=asr")
    assert "damaged" in refusal("check", tmp_path)


@pytest.mark.parametrize("braces", ["{000000..2999999}", "{0..1999}{0..1999}", "{x," + "{a,b}" * 21 + "}"])
def test_a_pattern_of_millions_is_refused_before_it_is_expanded(tmp_path, braces):
    assert "more than 1,000,000 names" in refusal("check", f"{corpus(tmp_path / 'd', 1)}/shard-{braces}.tar")


def test_a_folder_with_two_colons_in_its_name_is_a_folder(tmp_path):
    assert result("check", corpus(tmp_path / "a::b", 3))["dialogues"] == 3


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("prepare", "--max_skipped=5"),
        ("prepare", "--max_skipped=nan"),
        ("prepare", "--encoding=hex"),
        ("prepare", "--device=meta"),
        ("prepare", "--instruction=\udcff"),
        ("synthesize", "--max_wer=nan"),
        ("synthesize", "--max_wer=-inf"),
        ("synthesize", "--language=xx"),
        ("speak", "--temperature=inf"),
        ("evaluate", "--language=klingon"),
    ],
)
def test_a_value_out_of_range_is_refused_by_its_options_name(tmp_path, name, option):
    table = token_table(tmp_path / "t.csv", 2)
    arguments = {
        "prepare": lambda: [table, TONES],
        "synthesize": lambda: [table, *BEEPS],
        "speak": lambda: [PRIME_EXPORT, "--text=a"],
        "evaluate": lambda: [PRIME_EXPORT, "--data", corpus(tmp_path / "d", 1), "--judge", tiny_judge(tmp_path / "j")],
    }[name]()
    message = refusal(name, *arguments, "--out", tmp_path / "out.wav", option)
    assert option.partition("=")[0] in message.splitlines()[-1]


def test_a_rank_beyond_the_world_size_is_refused(tmp_path, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.setenv(name, "2")
    assert "RANK=2" in refusal("prepare", token_table(tmp_path / "t.csv", 2), TONES, "--out", tmp_path / "out")


def test_a_language_is_read_as_meant_and_one_that_the_judge_lacks_is_refused(tmp_path):
    arguments = ["evaluate", PRIME_EXPORT, "--data", corpus(tmp_path / "d", 1), "--timed=0"]
    arguments += ["--judge", tiny_judge(tmp_path / "judge"), "--out", tmp_path / "scores.json"]
    for typed in ("en-US", "EN", "en_GB"):
        result(*arguments, "--language", typed)
        assert json.loads((tmp_path / "scores.json").read_text())["settings"]["judge"]["language"] == "en"
    assert "does not know the language 'zu'" in refusal(*arguments, "--judge=openai/whisper-tiny", "--language=zu")


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("test_data", "/x::file://{data}", "no folder or URL"),
        ("test_data", "/x:{{:,:}}file://{data}", "no folder or URL"),
        ("test_match", "anything", "Give --match"),
    ],
)
def test_a_models_card_cannot_chain_file_systems_or_invent_a_match(tmp_path, key, value, named):
    export = shutil.copytree(PRIME_EXPORT, tmp_path / "export")
    data = corpus(tmp_path / "d", 1)
    card = json.loads((export / "voicegraft.json").read_text()) | {"test_data": data, key: value.format(data=data)}
    (export / "voicegraft.json").write_text(json.dumps(card))
    assert named in refusal("evaluate", export, "--timed=0", "--judge", tiny_judge(tmp_path / "judge"))

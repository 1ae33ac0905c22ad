"""`voicegraft check --show`."""

import re

import pytest

from tests.support import ToneCodec, command, exchange, refusal, result, speech, tone
from tests.support.cluster import Run
from tests.support.stock import Parts
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.shard_writer import write_shards


def masked_positions(row):
    return sum(int(count) for line in row["modality"] for count in re.findall(r" (\d+)", line))


@pytest.mark.parametrize("method", ["prime", "drvoice"])
def test_the_rows_are_those_that_a_run_begins_with(tmp_path, shards, method):
    options = Parts(method, shards).options()
    run = Run(tmp_path / "run", [])
    run.fit(*options, "--trainer.max_steps=2")
    rows = result("check", shards / "train", "--show=4", *options)["rows"]
    shown = [[line.split()[0] for lines in row["dialogues"] for line in lines if " user: " in line] for row in rows]
    assert shown == [ids for step in range(2) for _, ids in sorted(run.ids()[step].items())]
    assert [masked_positions(row) for row in rows] == [int(row["positions"].split()[0]) for row in rows]


def test_audio_positions_restart_with_each_reply_unless_the_recipe_says_otherwise(tmp_path):
    turns = (*exchange("Hi", "Yes", speech(4)), *exchange("And?", "No", speech(6)))
    write_shards([Dialogue("a", turns)], tmp_path / "d", ToneCodec().identity, 10)
    options = ["check", tmp_path / "d", "--show=1", "--config=tiny-prime", "--data.row_audio_steps=12"]
    (row,) = result(*options)["rows"]
    assert row["audio_positions"] == ["0-4 | 0-6"]  # each reply has an end token
    assert re.fullmatch(r"prompt_text \d+, reply 4, prompt_text \d+, reply 3", row["modality"][0])
    assert result(*options, "--model.audio_reset=false")["rows"][0]["audio_positions"] == ["0-11"]


def test_without_a_recipe_any_kind_of_dialogue_is_shown_as_text(tmp_path):
    turns = (Turn("user", clip=Clip.from_audio(tone(2))), Turn("assistant", "\x1b[2Jtwo\nlines"))
    write_shards([Dialogue("a", turns)], tmp_path / "d", ToneCodec().identity, 10)
    text = command("check", tmp_path / "d", "--show", 2)
    assert all(part in text for part in ("row 2", "[2.0 s of audio]", r"'\x1b[2Jtwo\nlines'", "user_speech 10"))
    assert "--show" in refusal("check", tmp_path / "d", "--show=-1")

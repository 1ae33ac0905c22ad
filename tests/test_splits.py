"""Which rows `prepare` holds out."""

import json
import shutil
from collections import defaultdict

import pyarrow.parquet
import pytest

from tests.support import result, tone
from tests.support.batch_jobs import TONES, write_table
from voicegraft.corpus.shard_reader import ShardSet


def sides(path, key, *options):
    """The splits in which each value of `key` occurs."""
    out = path.parent / f"out-{len(list(path.parent.glob('out-*')))}"
    result("prepare", path, "--out", out, TONES, "--test_fraction=0.3", *options)
    found = defaultdict(set)
    for split in ("train", "test"):
        for dialogue in ShardSet.open(str(out / split)):
            found[key(dialogue)].add(split)
    return found


def assert_split_apart(found):
    assert all(len(splits) == 1 for splits in found.values())
    assert 0.1 < sum(splits == {"test"} for splits in found.values()) / len(found) < 0.5


def prompt(dialogue):
    return dialogue.turns[0].as_text


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_row_keeps_its_split_when_the_corpus_grows_and_is_reordered(tmp_path):
    rows = [f"question {number},answer {number % 100}" for number in range(300)]
    small = sides(write_table(tmp_path / "t.csv", "prompt,reply", rows[:100]), prompt)
    large = sides(write_table(tmp_path / "t.csv", "prompt,reply", rows[::-1]), prompt)
    assert small == {key: large[key] for key in small}
    assert_split_apart(large)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ("Question {group}?,Answer", prompt),
        ("Question {group}?,Answer {copy} to {group}", prompt),
        ("Wording {copy} of {group},A long answer that is number {group}", lambda each: each.turns[1].content),
        ("Say something,Answer {group}", lambda each: each.turns[1].content),
    ],
    ids=["repeated rows", "same prompt", "same long reply", "one prompt for all"],
)
def test_rows_with_the_same_text_stay_on_one_side(tmp_path, row, key):
    rows = [f"{copy}-{group}," + row.format(group=group, copy=copy) for copy in range(3) for group in range(60)]
    assert_split_apart(sides(write_table(tmp_path / "t.csv", "id,prompt,reply", rows), key))


def test_copies_of_one_recording_stay_on_one_side_whatever_their_texts(tmp_path):
    for number in range(40):
        tone(0.1, pitch=200 + 17 * number).save_wav(tmp_path / f"{number}-a.wav")
        shutil.copy(tmp_path / f"{number}-a.wav", tmp_path / f"{number}-b.wav")
    rows = [f"{n}-{copy}.wav,Question {n}{copy},Answer {n}{copy}" for n in range(40) for copy in "ab"]
    table = write_table(tmp_path / "t.csv", "user_audio,prompt,reply", rows)
    assert_split_apart(sides(table, lambda each: each.turns[0].clip.data))


def test_renamed_copies_in_parquet_stay_on_one_side_when_their_text_is_common(tmp_path):
    clips = [tone(0.2, 16_000, 200 + 7 * number).encode("flac") for number in range(40)]
    rows = [
        {"id": f"{number}/{copy}", "audio": {"bytes": clip, "path": f"{number}-{copy}.flac"}, "text": "seven"}
        for copy in range(3)
        for number, clip in enumerate(clips)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert_split_apart(sides(tmp_path / "t.parquet", lambda dialogue: dialogue.id.partition("/")[0], "--task=asr"))


def test_spoken_digits_are_split_by_recording_and_not_by_digit(tmp_path):
    for number in range(100):
        tone(0.1, pitch=200 + 17 * number).save_wav(tmp_path / f"{number}.wav")
    rows = [f"{number}.wav,digit {number % 4},After {number % 4} comes another digit" for number in range(100)]
    table = write_table(tmp_path / "t.csv", "user_audio,transcript,reply", rows * 2)
    assert_split_apart(sides(table, lambda each: each.turns[0].clip.data))
    assert list(sides(table, prompt).values()) == [{"train", "test"}] * 4


@pytest.mark.parametrize("greeting", [[], ["Hello", "Hello! How can I help you today?"]], ids=["plain", "greeting"])
def test_rounds_that_repeat_their_history_stay_on_one_side(tmp_path, greeting):
    def messages(dialogue, rounds):
        texts = greeting + [f"{dialogue} says {turn}" for turn in range(2 * rounds)]
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    rows = [{"messages": messages(dialogue, rounds)} for dialogue in range(30) for rounds in range(1, 6)]
    assert_split_apart(sides(write_jsonl(tmp_path / "in.jsonl", rows), lambda each: each.turns[-1].content.split()[0]))


def test_rounds_that_are_numbered_rows_stay_on_one_side(tmp_path):
    rows = [
        {"index": index, "round": turn, "source_wav": None, "source_text": f"{index} asks {turn}", "target_text": "Yes"}
        for index in range(40)
        for turn in range(3)
    ]
    assert_split_apart(sides(write_jsonl(tmp_path / "in.jsonl", rows), lambda each: prompt(each).split()[0]))


def test_a_chain_of_shared_texts_does_not_make_the_corpus_one_lump(tmp_path):
    rows = [f"This is the long sentence {number},This is the long sentence {number + 1}" for number in range(400)]
    assert_split_apart(sides(write_table(tmp_path / "t.csv", "prompt,reply", rows), prompt))

"""What the samples of other people's tars are taken to mean."""

import io
import pickle
import tarfile

import numpy as np
import pytest
import webdataset

from tests.support.tars import write_tar
from voicegraft.corpus.records import BadField
from voicegraft.corpus.tar_reading import DamagedTar, read_samples, sample_in
from voicegraft.corpus.tar_samples import SampleReader
from voicegraft.errors import VoicegraftError

TOKENS = np.array([1, 2, 3])
ASKED = {"role": "user", "content": "Is it on?"}
ANSWERED = {"role": "assistant", "content": "Yes."}


def samples_of(path, passed_over=None):
    with path.open("rb") as stream:
        return list(read_samples(stream, path.name, ([] if passed_over is None else passed_over).append))


@pytest.fixture
def read(tmp_path):
    def reading(members, **options):
        (sample,) = samples_of(write_tar(tmp_path / "a.tar", [{"__key__": "a/b.c/7", **members}]))
        return SampleReader(**options).read(sample)

    return reading


def turns(reading):
    """Each turn's content, transcript, audio and tokens."""
    return [
        (turn.content, turn.transcript, turn.audio and turn.audio.content, turn.tokens)
        for turn in reading.record.messages
    ]


def test_samples_are_those_that_webdataset_finds_and_each_lies_in_its_range(tmp_path):
    keys = ["a/b.c/7", "a/b.c/8", "./9", "long" * 20 + "/" + "name" * 20]
    path = write_tar(tmp_path / "a.tar", [{"__key__": key, "Reply.NPY": b"1", "txt": key} for key in keys])
    theirs = list(webdataset.WebDataset(str(path), shardshuffle=False))
    ours = samples_of(path)
    assert [each.key for each in ours] == [each["__key__"] for each in theirs] == keys
    assert [each.members for each in ours] == [{"reply.npy": b"1", "txt": each["txt"]} for each in theirs]
    assert [sample_in(path.read_bytes()[each.start : each.end]).members for each in ours] == [
        each.members for each in ours
    ]


def test_hidden_files_and_links_are_counted_and_split_no_sample(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("d/1.txt", "d/._1.wav", "d/1.wav", "README", "d/2.txt", "d/2.txt"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("d/3.wav")
        link.type = tarfile.SYMTYPE
        tar.addfile(link)
    passed_over = []
    first, second = samples_of(tmp_path / "a.tar", passed_over)
    assert (list(first.members), first.repeated, len(passed_over)) == (["txt", "wav"], None, 3)
    with pytest.raises(BadField, match="twice"):
        SampleReader(task="tts").read(second)


@pytest.mark.parametrize("spoil", [lambda tar: tar[:1024], lambda tar: tar[:1024] + bytes(512) + tar[1536:]])
def test_a_tar_that_ends_early_between_two_samples_is_refused(tmp_path, spoil):
    path = write_tar(tmp_path / "a.tar", [{"__key__": key, "txt": "Hi."} for key in "abc"])
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DamagedTar, match="not a whole tar"):
        samples_of(path)


SPOKEN_EXCHANGE = [(None, "Is it on?", b"q", None), ("Yes.", None, None, [1, 2, 3])]
TYPED_EXCHANGE = [("Is it on?", None, None, None), ("Yes.", None, None, [1, 2, 3])]
MEANINGS = {
    "tts": (
        {"txt": "Hi.\n", "npy": TOKENS, "wav": b"q"},
        {"task": "tts"},
        [("Hi.", None, None, None), ("Hi.", None, None, [1, 2, 3])],
    ),
    "asr": (
        {"json": {"text": "Hi.", "wav": "gone/7.mp3"}, "mp3": b"q"},
        {"task": "asr"},
        [(None, "Hi.", b"q", None), ("Hi.", None, None, None)],
    ),
    "echo": (
        {"json.gz": {"sentence": "Hi."}, "flac": b"q", "npy": TOKENS[None]},
        {"task": "echo"},
        [(None, "Hi.", b"q", None), ("Hi.", None, None, [1, 2, 3])],
    ),
    "columns": (
        {"json": {"text": "no", "meta": {"Said": "Hi."}}, "a.wav": b"no", "b.wav": b"q"},
        {"task": "tts", "columns": {"text": "meta.Said", "audio": "b.wav"}},
        [("Hi.", None, None, None), ("Hi.", None, b"q", None)],
    ),
    "messages": ({"json": {"messages": [ASKED, ANSWERED]}, "reply.npy": TOKENS, "emb.npy": TOKENS}, {}, TYPED_EXCHANGE),
    "text members": ({"prompt.txt": "Is it on?", "reply.txt": "Yes.", "npy": TOKENS}, {}, TYPED_EXCHANGE),
    "question": (
        {"json": {"question": "Is it on?", "answer": "Yes."}, "wav": b"q", "npy": TOKENS},
        {},
        SPOKEN_EXCHANGE,
    ),
    "references": (
        {
            "json": [{"role": "user", "transcript": "Is it on?", "audio": "7.0.wav"}, ANSWERED | {"tokens": "1.npy"}],
            "0.wav": b"q",
            "1.npy": TOKENS,
        },
        {},
        SPOKEN_EXCHANGE,
    ),
    "markers": (
        {"json": {"conversations": [{"from": "human", "value": "<audio>"}, {"from": "gpt", "value": "Yes."}]}}
        | {"wav": b"q", "reply.wav": b"r"},
        {},
        [(None, None, b"q", None), ("Yes.", None, b"r", None)],
    ),
    "typed parts": (
        {"json": [{"role": "user", "content": [{"type": "audio", "audio": "x/q.wav"}]}, ANSWERED], "wav": b"q"},
        {},
        [(None, None, b"q", None), ("Yes.", None, None, None)],
    ),
    "numbered": (
        {"json": {"messages": [ASKED, ANSWERED] * 2}, "10.npy": TOKENS[:1], "2.npy": TOKENS},
        {},
        [*TYPED_EXCHANGE, TYPED_EXCHANGE[0], ("Yes.", None, None, [1])],
    ),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_a_sample_becomes_its_dialogue(read, case):
    members, options, expected = MEANINGS[case]
    reading = read(members, **options)
    reading.record.validate()
    assert (reading.record.id, turns(reading)) == ("a/b.c/7", expected)


def test_what_is_no_part_of_the_dialogue_is_named(read):
    reading = read({"json": {"text": "Hi.", "dnsmos": 3.1}, "npy": TOKENS, "wav": b"q", "jpg": b"p"}, task="tts")
    assert reading.passed_over == ["member jpg", "member wav", "field dnsmos"]


REFUSALS = {
    "--columns text=txt or --columns text=text": {"txt": "Hi.", "json": {"text": "Bye."}, "npy": TOKENS},
    "members a.npy, b.npy, txt. Give --columns tokens=a.npy or": {"txt": "Hi.", "a.npy": TOKENS, "b.npy": TOKENS},
    "JSON fields caption. If one is the text, give --columns text=NAME": {"json": {"caption": "Hi."}, "npy": TOKENS},
    "--columns audio=wav if it is the user's": {"json": [ASKED, ANSWERED], "wav": b"q"},
    "any of 2 turns": {"json": [ASKED, ANSWERED] * 2, "npy": TOKENS},
    "'/data/q.wav', which is not in the sample": {"json": [ASKED | {"audio": "/data/q.wav"}, ANSWERED]},
    "audio that is not in the sample": {"json": {"messages": [ASKED, ANSWERED], "audio": "q.wav"}},
    "audio marker": {"json": [{"role": "user", "content": "<audio>"}, ANSWERED]},
    "flat list of integers": {"json": [ASKED, ANSWERED], "npy": np.ones((2, 3), int)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_nothing_is_guessed(read, message):
    with pytest.raises(BadField) as refusal:
        read(REFUSALS[message])
    assert message in str(refusal.value)


def test_columns_take_the_roles_of_tables_and_an_empty_name_for_none(read):
    members = {"json": {"q": "Is it on?", "a": "Yes.", "speaker": "Ann"}, "x.wav": b"q", "y.wav": b"no", "npy": TOKENS}
    reading = read(members, columns={"transcript": "q", "reply": "a", "user_audio": "x.wav", "speaker": ""})
    assert (turns(reading), reading.passed_over) == (SPOKEN_EXCHANGE, ["member y.wav", "field speaker"])
    with pytest.raises(VoicegraftError, match="not start"):
        SampleReader(columns={"start": "offset"})


def test_a_lone_utterance_needs_a_task(read):
    with pytest.raises(VoicegraftError, match="needs --task"):
        read({"txt": "Hi.", "npy": TOKENS})


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("extension", ["pkl", "pyd", "pth", "npy"])
def test_nothing_is_unpickled(read, tmp_path, extension):
    mark = LeavesAMark(tmp_path / "mark")
    array = io.BytesIO()
    np.save(array, np.array([mark]), allow_pickle=True)
    members = {"txt": "Hi.", extension: array.getvalue() if extension == "npy" else pickle.dumps(mark)}
    for columns in ({}, {"tokens": extension}, {"text": extension}):
        with pytest.raises(BadField):
            read(members, task="tts", columns=columns)
    assert not mark.path.exists()

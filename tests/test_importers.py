"""Other people's formats, and tables as people save them."""

import json
import unicodedata

import av
import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import torch

from tests.support import ToneCodec, refusal, result, tone
from tests.support.batch_jobs import TONES
from tests.support.inputs import SCALE, cut, jsonl, prepared, seconds, tar
from voicegraft.audio import read_audio
from voicegraft.corpus.shard_reader import ShardSet


@pytest.fixture
def here(tmp_path):
    SCALE.save_wav(tmp_path / "scale.wav")
    return tmp_path


def test_lhotse_seeks_to_each_supervision_and_reads_libriheavy_texts(here):
    two = cut(
        "c",
        1,
        4,
        {"id": "s1", "start": 0, "duration": 1, "text": "one"},
        {"id": "s2", "start": 2, "duration": 2, "text": "two"},
    )
    heavy = cut("small/1/a_0", 5, 1, {"start": 0, "duration": 1, "custom": {"texts": ["Cased, text.", "CASED TEXT"]}})
    wanted = {"s1": [("one", None), ("one", [1])], "s2": [("two", None), ("two", [3, 4])]}
    wanted["small/1/a_0"] = [("Cased, text.", None), ("Cased, text.", [5])]
    (here / "cuts.json").write_text(json.dumps([two, heavy], indent=2))
    assert (
        prepared(jsonl(here / "cuts.jsonl.gz", two, heavy), "--task=tts")
        == prepared(here / "cuts.json", "--task=tts")
        == wanted
    )


def test_lhotse_never_runs_a_command_and_never_cuts_silently(here):
    supervision = {"start": 0, "duration": 2, "text": "x"}
    rows = [cut("c", 0, 2, supervision, source=f"touch {here / 'ran'}", kind="command"), cut("late", 5, 2, supervision)]
    arguments = ["--out", here / "out", TONES, "--task=asr"]
    assert "'command' source" in refusal("prepare", jsonl(here / "a.jsonl", rows[0]), *arguments)
    assert "ends before 7 s" in refusal("prepare", jsonl(here / "b.jsonl", rows[1]), *arguments)
    assert not (here / "ran").exists()


def test_shar_with_and_without_target_audio(here):
    (shar := here / "shar").mkdir()
    user, agent = ({"start": n, "duration": 1, "text": who, "speaker": who} for n, who in enumerate(("user", "agent")))
    jsonl(shar / "cuts.000000.jsonl.gz", cut("a.1", 0, 2, user, source="", kind="shar"))
    tar(shar / "recording.000000.tar", {"a.1.flac": seconds(2, 4), "a.1.json": b"{}"})
    assert prepared(shar, "--task=asr") == {"a.1": [("user", [2]), ("user", None)]}

    target = {"duration": 2, "sources": [{"type": "shar", "channels": [0], "source": ""}]}
    jsonl(
        shar / "cuts.000000.jsonl.gz",
        cut("a.1", 0, 2, user, agent, source="", kind="shar") | {"custom": {"target_audio": target}},
    )
    tar(shar / "target_audio.000000.tar", {"a.1.flac": seconds(4, 6), "a.1.json": b"{}"})
    assert prepared(shar) == {"a.1": [("user", [2]), ("agent", [5])]}


def test_nemo_rows_keep_their_stretch_of_audio_and_their_answer(here):
    rows = [{"audio_filepath": "scale.wav", "offset": 4, "duration": None, "text": "end"}]
    rows += [{"audio_filepath": "scale.wav", "duration": 1.0, "context": "Which?", "answer": "First"}]
    rows += [{"id": "all", "audio_filepath": "scale.wav", "duration": 1000, "text": "all"}]
    assert prepared(jsonl(here / "train.json", *rows), "--task=echo") == {
        "all": [("all", [0, 1, 2, 3, 4, 5])] * 2,
        "scale.wav@4": [("end", [4, 5]), ("end", [4, 5])],
        "scale.wav": [("Which?", [0]), ("First", None)],
    }


def test_common_voice_and_covost_keep_quotes_and_na(here):
    (here / "clips").mkdir()
    soundfile.write(here / "clips" / "a.mp3", tone(1, 48000, pitch=500).samples, 48000)
    (here / "covost.tsv").write_text('sentence\tpath\ttranslation\n"Open\ta.mp3\tNA\n"Whole."\ta\tsaid" so\n')
    texts = {name: [text for text, _ in turns] for name, turns in prepared(here / "covost.tsv").items()}
    assert texts == {"a.mp3": ['"Open', "NA"], "a": ['"Whole."', 'said" so']}
    (here / "train.tsv").write_text("client_id\tpath\tsentence\tup_votes\nx\ta.mp3\tNA\t2\n")
    assert prepared(here / "train.tsv", "--task=asr")["a.mp3"][1] == ("NA", None)


def test_voice_assistant_parquet_and_the_need_to_name_a_codec(here):
    row = {"question": "Q", "question_audio": {"bytes": seconds(1, 2), "path": "stale.wav"}, "answer": "A"}
    (here / "data").mkdir()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"answer_cosyvoice_speech_token": [7, 9]}]), here / "data/t.parquet"
    )
    assert prepared(here / "data") == {"t-1": [("Q", [1]), ("A", [7, 9])]}
    assert "Give --codec" in refusal("prepare", here / "data", "--out", here / "unnamed")
    result("prepare", here / "data", "--out", here / "s3", "--codec=cosyvoice2")
    assert ShardSet.open(str(here / "s3")).codec.codebook_size == 6561


def test_sharegpt_vocalnet_and_slam_omni_put_speech_on_the_right_turns(here):
    (here / "one.flac").write_bytes(seconds(1, 2))
    np.save(here / "units.npy", np.array([[3, 4]]))
    messages = [{"role": "user", "content": "<audio>What?"}, {"role": "assistant", "content": "That."}]
    (here / "share.json").write_text(json.dumps([{"messages": messages, "audios": ["one.flac"]}]))
    assert prepared(here / "share.json") == {"share-1": [("What?", [1]), ("That.", None)]}
    mismatch = jsonl(here / "bad.jsonl", {"messages": messages, "audios": ["one.flac"] * 2})
    assert "2 files for 1 <audio>" in refusal("prepare", mismatch, "--out", here / "bad", TONES)

    turns = [{"from": "human", "value": "<speech>"}, {"from": "gpt", "value": "Yes"}]
    vocalnet = jsonl(here / "v.json", {"id": "v", "speech": "one.flac", "units": "units.npy", "conversations": turns})
    assert prepared(vocalnet) == {"v": [(None, [1]), ("Yes", [3, 4])]}
    slam = {"key": "k", "source_wav": "one.flac", "source_text": "Q", "target_text": "A", "target_token": [5]}
    assert prepared(jsonl(here / "slam.jsonl", slam)) == {"k": [("Q", [1]), ("A", [5])]}


def test_tars_and_folders_pair_each_recording_with_its_text(here):
    members = {
        "x/a.1.flac": seconds(1, 2),
        "b.txt": "汉字\n".encode(),
        "x/._a.1.flac": b"junk",
        "b.flac": seconds(2, 3),
    }
    members["x/a.1.json"] = json.dumps({"text": "first", "wav": "stale/path.mp3"}).encode()
    wanted = {"x/a.1": [("first", None), ("first", [1])], "b": [("汉字", None), ("汉字", [2])]}
    assert prepared(tar(here / "shard.tar", members), "--task=tts") == wanted
    (here / "recordings" / "x").mkdir(parents=True)
    for name, data in members.items():
        (here / "recordings" / name).write_bytes(data)
    assert prepared(here / "recordings", "--task=tts") == wanted


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "opus", "m4a", "webm"])
def test_every_audio_format_in_stereo_whole_and_in_part(tmp_path, suffix):
    path, stereo = tmp_path / f"scale.{suffix}", torch.stack([SCALE.at_rate(48000)] * 2).numpy()
    if suffix in ("wav", "flac", "mp3", "ogg"):
        soundfile.write(path, stereo.T, 48000)
    else:
        with av.open(path, "w") as file:
            stream, frame = (
                file.add_stream("aac" if suffix == "m4a" else "libopus", rate=48000),
                av.AudioFrame.from_ndarray(stereo, "fltp"),
            )
            frame.sample_rate, frame.pts = 48000, 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
    assert read_audio(path).seconds == pytest.approx(6, abs=0.06)
    for start in (0.5, 3.5):
        assert ToneCodec().encode(read_audio(path, start, 1)).tolist()[11:14:2] == [int(start), int(start) + 1]


TABLE = 'id,prompt,reply,reply_audio\n007,"Café, two\nlines",NA,scale.wav\n8,What?,"He said ""no"".",\n'
SAVED_AS = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";").replace("é;", "é,"),
    "tabs": lambda text: text.replace(",", "\t").replace("é\t", "é,"),
    "header in words": lambda text: text.replace("id,prompt,reply,reply_audio", " ID , Prompt,REPLY,Reply Audio "),
    "title and blank rows": lambda text: "sep=,\nOur replies, 2026\n\n" + text.replace("\n8", "\n,,,\n  \n8") + ",,,\n",
    "spaces after commas": lambda text: text.replace(",", ", ").replace("é,  ", "é, "),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "empty last cell left out": lambda text: text.removesuffix(",\n"),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_table_as_people_save_it_reads_the_same(here, variant):
    (here / "table.CSV").write_bytes(SAVED_AS[variant](TABLE).encode())
    assert prepared(here / "table.CSV") == {
        "007": [("Café, two\nlines", None), ("NA", [0, 1, 2, 3, 4, 5])],
        "8": [("What?", None), ('He said "no".', None)],
    }


def test_a_line_break_in_a_cell_or_in_a_manifests_row_is_no_new_row(here):
    (here / "t.csv").write_text('prompt,reply\n"Hello, you\nthere",Hi\n')
    row = '{"messages": [\n  {"role": "user", "content": "Hello, you\\nthere"},\n'
    row += '  {"role": "assistant", "content": "Hi"}]}\n'
    (here / "t.jsonl").write_text(row)
    assert (
        prepared(here / "t.csv") == prepared(here / "t.jsonl") == {"t-1": [("Hello, you\nthere", None), ("Hi", None)]}
    )


def test_bare_quotes_in_a_tsv_swallow_no_row(here):
    (here / "t.tsv").write_text('prompt\treply\n"Open\tone\nplain\ttwo"\n"Hi," I said\tthree\n')
    assert [turns[0][0] for turns in prepared(here / "t.tsv").values()] == ['"Open', "plain", '"Hi," I said']


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"prompt,reply\nHello, you,Hi\n", "line 2: it has more cells"),
        (b'prompt,reply\n"Hello,Hi\n', "line 2: a quote is not closed"),
        (b"prompt,reply,reply\na,b,c\n", "two columns named 'reply'"),
        (b"prompt,reply,reply_audoi\na,b,c\n", "did you mean 'reply_audio'"),
        (b"prompt,reply,audio\na,b,c\n", "user_audio or reply_audio"),
        (b"prompt,reply,reply_audio\na,b,gone.wav\n", "line 2: field 'reply_audio'"),
        (b"prompt,reply\nCaf\xe9,b\n", "--encoding"),
        (b"prompt,reply,path,sentence\na,b,c,d\n", "table or commonvoice"),
        (b"question,response\na,b\n", "Cannot tell the format"),
        (b"prompt,reply\n", "holds no rows"),
    ],
)
def test_an_ambiguous_table_gets_its_cause(here, text, named):
    (here / "t.csv").write_bytes(text)
    assert named in refusal("prepare", here / "t.csv", "--out", here / "out", TONES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_can_be_named(here, encoding):
    (here / "t.csv").write_bytes("prompt;reply\nCafé;b\n".encode(encoding))
    assert prepared(here / "t.csv", f"--encoding={encoding}")["t-1"][0][0] == "Café"


@pytest.mark.parametrize(
    ("name", "table", "answers"),
    [
        ("llama.tsv", "Questions\tAnswer\tWav Filename\nWhere?\tParis, France\tscale.wav\n", ["Paris, France"]),
        ("web.csv", "question,answers,audio_filename\nWhere?,Paris; Lutetia,q.wav\n", ["Paris", "Lutetia"]),
        (
            "trivia.csv",
            'audio_filename,question,answer_normalized_value,answer_normalized_aliases\nq.wav,Where?,paris,"lutetia,paris"\n',
            ["paris", "lutetia"],
        ),
        ("printed.csv", """audio,question,answers\nscale.wav,Where?,"['a; b' ""it's""]"\n""", ["a; b", "it's"]),
        ("voicebench.jsonl", '{"audio": "scale.wav", "prompt": "Where?", "reference": "Paris"}', ["Paris"]),
        ("big_bench.jsonl", '{"file_name": "scale.wav", "question": "Where?", "official_answer": 7}', ["7"]),
        ("reasoning.csv", "Prompt,参考答案,audio_filename\nWhere?,Paris,q.wav\n", ["Paris"]),
        ("alpaca.csv", "instruction,output,audio_filename\nWhere?,In Paris.,q.wav\n", []),
        ("covost.jsonl", '{"audio": "scale.wav", "sentence": "Where?", "translation": "Wo?"}', []),
        (
            "own.jsonl",
            '{"messages": [{"role": "user", "audio": "scale.wav", "transcript": "Where?"}, '
            '{"role": "assistant", "content": "In Paris.", "answers": ["Paris", "France"]}]}',
            ["Paris", "France"],
        ),
    ],
)
def test_test_sets_keep_every_answer(here, name, table, answers):
    SCALE.save_wav(here / "audios" / "q.wav")
    (here / name).write_text(table)
    result("prepare", here / name, "--out", here / "out", TONES)
    ((user, reply),) = next(iter(ShardSet.open(str(here / "out")))).exchanges
    assert (user.content, user.transcript, user.clip.seconds, list(reply.answers)) == (None, "Where?", 6, answers)
    assert reply.content in [*answers[:1], "Wo?", "In Paris."]


@pytest.mark.parametrize("rate", [44101, 383_999])
def test_an_odd_sample_rate_is_resampled_in_little_memory(rate):
    resampled = tone(1, rate, pitch=440).at_rate(16000)
    assert len(resampled) == 16000 and torch.fft.rfft(resampled).abs().argmax() == 440

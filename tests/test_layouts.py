"""The layouts in which corpora are published, and what `prepare` says of the parts that it does not use."""

import base64
import contextlib
import io
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

from tests.support import refusal, result
from tests.support.batch_jobs import BEEPS, TONES, contents
from tests.support.inputs import cut, heard, jsonl, prepared, seconds, tar, write_files
from voicegraft.corpus.shard_reader import ShardSet

ASR = "--task=asr"
ONE = seconds(1, 2)
TWO = seconds(2, 3)
SCALE = seconds(0, 6)
QUESTION = {"role": "user", "content": "What?"}
REPLY = {"role": "assistant", "content": "That."}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def refused(path, *options):
    return refusal("prepare", path, "--out", path.parent / "refused", TONES, *options)


def report(path, *options):
    return result("prepare", path, "--out", path.parent / "out", TONES, *options)


def speakers(path, *options):
    report(path, "--task=tts", *options)
    return [(each.turns[1].content, each.turns[1].speaker) for each in ShardSet.open(str(path.parent / "out"))]


TABLES = {
    "audiofolder": ("metadata.csv", "file_name,caption\nwavs/a.flac,One\n"),
    "common voice as csv": ("t.csv", 'path,sentence\nwavs/a.flac,"One"\n'),
    "xtts": ("t.csv", "audio_file|text|speaker_name\nwavs/a.flac|One|ann\n"),
    "speechbrain": ("t.csv", "ID,duration,wav,spk_id,wrd\na,0.3,$data_root/wavs/a.flac,ann,One\n"),
    "wenet": ("data.list", '{"key": "a", "wav": "scale.flac", "txt": "One", "start": 1, "end": 2}\n'),
    "tokens of the text": ("t.jsonl", '{"audio": "wavs/a.flac", "text": "One", "tokens": [3], "words": ["One"]}\n'),
    "piper": ("metadata.csv", "a|One\n"),
    "piper with paths": ("list.txt", "wavs/a.flac|One\n"),
    "lj speech": ("metadata.csv", "a|One 1|One\n"),
}


@pytest.mark.parametrize("layout", TABLES)
def test_a_table_with_usual_names_needs_no_columns(folder, layout):
    name, text = TABLES[layout]
    write_files(folder, {"wavs/a.flac": ONE, "scale.flac": SCALE, name: text})
    assert list(prepared(folder / name, "--task=echo").values()) == [[("One", [1]), ("One", [1])]]


@pytest.mark.parametrize(
    ("text", "listed", "columns"),
    [
        ("audio,text,sentence\na.flac,No,One\n", "audio, text, sentence", "text=sentence"),
        ("wav,path,text\na.flac,no.wav,One\n", "wav, path, text", "audio=wav"),
        ("Clip,What Is Said\na.flac,One\n", "clip, what_is_said", "audio=Clip,text=What Is Said"),
        ("file_name,mood,said\na.flac,calm,One\n", "file_name, mood, said", "text=said"),
        ("a|One|ann\n", "2 ('One'), 3 ('ann", "audio=1,text=2,speaker=3"),
        ("a|One|w \N{LATIN SMALL LETTER TURNED V} n\n", "2 ('One')", "text=2"),
        ("a|ann|One|en\n", "4 ('en", "text=3"),
    ],
)
def test_an_ambiguous_table_lists_its_columns_and_is_read_once_they_are_named(folder, text, listed, columns):
    write_files(folder, {"a.flac": ONE, "t.csv": text})
    message = refused(folder / "t.csv", ASR)
    assert listed in message and "--columns" in message
    assert list(heard(folder / "t.csv", f"--columns={columns}").values()) == [("One", [1])]


def test_columns_name_the_sides_of_an_exchange_and_must_exist(folder):
    write_files(folder, {"a.flac": ONE, "t.csv": "q,audio,r\nWhat?,a.flac,That.\n"})
    read = prepared(folder / "t.csv", "--columns=prompt=q,reply=r,reply_audio=audio")
    assert read == {"t-1": [("What?", None), ("That.", [1])]}
    assert "whose speech" in refused(folder / "t.csv", "--columns=prompt=q,reply=r")
    assert "names gone, but" in refused(folder / "t.csv", "--columns=prompt=gone,reply=r")
    assert "ROLE=NAME" in refused(folder / "t.csv", "--columns=sound=audio")


def test_pipers_second_column_is_the_speaker_and_a_stray_bar_spoils_only_its_row(folder):
    rows = "wavs/a.flac|ann|It is one.\nb.flac|It is two.\na|ann|It is. | Or not.\n"
    write_files(folder, {"wavs/a.flac": ONE, "wavs/b.flac": TWO, "metadata.csv": rows})
    assert speakers(folder, "--max_skipped=0.5") == [("It is one.", "ann"), ("It is two.", None)]


def test_covosts_escaped_quotes_are_unescaped(folder):
    write_files(
        folder, {"clips/a.mp3": ONE, "t.tsv": 'path\tsentence\ttranslation\na.mp3\t\\"Ja\\"\tHe said \\"yes\\"\n'}
    )
    assert prepared(folder / "t.tsv") == {"a.mp3": [('"Ja"', [1]), ('He said "yes"', None)]}


@pytest.mark.parametrize(
    "texts",
    [
        {"a.txt": "One", "a.lab": "0.10\t0.90\tspeech\n"},
        {"a.TXT": "0 16000 One\n", "a.PHN": "0 3050 h#\n"},
        {"a.lab": "One"},
        {"a.normalized.txt": "One", "a.original.txt": "1"},
    ],
)
def test_the_words_beside_a_recording_are_its_text(folder, texts):
    assert heard(write_files(folder, {"a.flac": ONE, **texts})) == {"a": ("One", [1])}


@pytest.mark.parametrize(
    "labels", ["0.10\t0.90\tspeech\n", "0 5000000 sil\n", "0 90 h#\n90 200 w\n", "#\n0.2 125 pau\n"]
)
def test_timing_labels_are_never_a_text(folder, labels):
    assert "a.lab holds timing labels" in refused(write_files(folder, {"a.flac": ONE, "a.lab": labels}), ASR)


def test_a_folder_follows_links_and_counts_what_it_leaves_out(folder, tmp_path):
    sphere = io.BytesIO()
    soundfile.write(sphere, *soundfile.read(io.BytesIO(ONE)), format="NIST")
    write_files(tmp_path / "store", {"b.flac": TWO, "b.txt": "Two"})
    write_files(folder, {"x/c.sph": sphere.getvalue(), "x/c.txt": "One", "x/lone.txt": "No", "x/film.avi": "?"})
    write_files(folder, {".old/a.flac": ONE, ".old/a.txt": "Old"})
    (folder / "y").symlink_to(tmp_path / "store")
    (folder / "x" / "up").symlink_to(folder)
    assert heard(folder) == {"x/c": ("One", [1]), "y/b": ("Two", [2])}
    passed_over = {"hidden files and folders": 1, ".txt files": 1, ".avi files": 1, "links back into the input": 1}
    assert report(folder, ASR)["passed_over"] == passed_over


def test_shards_inside_the_input_folder_are_no_input(folder):
    write_files(folder, {"a.flac": ONE, "a.txt": "One"})
    for _ in range(2):
        assert result("prepare", folder, "--out", folder / "shards", TONES, ASR)["dialogues"] == 1


@pytest.mark.parametrize("gains", [[0], [1, -1]], ids=["zeros", "opposed channels"])
def test_silence_is_a_bad_row(folder, gains):
    samples, rate = soundfile.read(io.BytesIO(ONE))
    soundfile.write(folder / "a.wav", samples[:, None] * gains, rate)
    assert "it is silent" in refused(write_files(folder, {"a.txt": "One"}), "--task=tts")


CORPORA = {
    "librispeech": {
        "19/198/19-198.trans.txt": "19-198-0000 ONE\n19-198-0001 TWO\n",
        "19/198/19-198-0000.flac": ONE,
        "19/198/19-198-0001.flac": TWO,
    },
    "libritts": {
        **{f"19/198/19_198_000000_00000{n}.normalized.txt": text for n, text in enumerate(["ONE", "TWO"])},
        **{f"19/198/19_198_000000_00000{n}.wav": clip for n, clip in enumerate([ONE, TWO])},
        "19/198/19_198.trans.tsv": "19_198_000000_000000\t1\tONE\n",
    },
    "vctk 0.80": {
        **{f"txt/19/19_00{n}.txt": text for n, text in enumerate(["ONE\n", "TWO\n"])},
        **{f"wav48/19/19_00{n}.wav": clip for n, clip in enumerate([ONE, TWO])},
    },
    "vctk 0.92": {
        **{f"txt/19/19_00{n}.txt": text for n, text in enumerate(["ONE\n", "TWO\n"])},
        **{f"wav48_silence_trimmed/19/19_00{n}_mic1.flac": clip for n, clip in enumerate([ONE, TWO])},
        "wav48_silence_trimmed/19/19_000_mic2.flac": SCALE,
    },
    "kaldi": {"wav.scp": "b b.flac\na\ta.flac\n", "text": "a ONE\nb TWO\n", "utt2spk": "a 19\nb 19\n"}
    | {"a.flac": ONE, "b.flac": TWO, "split2/1/wav.scp": "a a.flac\n"},
    "kaldi with segments": {"wav.scp": "r r.flac\n", "text": "a ONE\nb TWO\n", "utt2spk": "a 19\nb 19\n"}
    | {"segments": "a r 1.0 2.0\nb r 2 -1\n", "r.flac": seconds(0, 3)},
}


@pytest.mark.parametrize("layout", CORPORA)
def test_a_published_corpus_gives_each_text_its_audio_and_speaker(folder, layout):
    write_files(folder, CORPORA[layout])
    assert list(heard(folder).values()) == [("ONE", [1]), ("TWO", [2])]
    assert speakers(folder) == [("ONE", "19"), ("TWO", "19")]


def test_kaldis_commands_are_never_run_and_no_utterance_goes_uncounted(folder):
    scp = f"a a.flac\nb touch {folder / 'ran'} |\nuntold a.flac\n"
    write_files(folder, {"wav.scp": scp, "text": "a ONE\nb TWO\nunheard THREE\n", "a.flac": ONE})
    assert report(folder, ASR, "--max_skipped=0.8")["skipped"] == 3
    assert "a command, which is never run" in (folder.parent / "out" / "skipped.txt").read_text()
    assert not (folder / "ran").exists()


def test_lhotses_two_manifests_are_read_once_however_they_are_named(folder):
    write_files(folder, {"scale.wav": SCALE})
    recording = cut("", 0, 6)["recording"] | {"id": "r", "num_samples": 48000}
    recordings = jsonl(folder / "x_recordings_all.jsonl.gz", recording)
    rows = [{"id": f"s{n}", "recording_id": "r", "start": n, "duration": 1, "text": str(n)} for n in (4, 1)]
    supervisions = jsonl(folder / "x_supervisions_all.jsonl.gz", *rows)
    assert heard(folder) == heard(recordings) == heard(supervisions) == {"s4": ("4", [4]), "s1": ("1", [1])}
    assert result("prepare", recordings, supervisions, "--out", folder / "both", TONES, ASR)["dialogues"] == 2


def test_a_supervision_that_touches_two_cuts_comes_once(folder):
    def supervisions(start):
        return [{"id": f"s{n}", "start": float(n) - start, "duration": 2, "text": str(n)} for n in (0, 1)]

    write_files(folder, {"scale.wav": SCALE})
    cuts = jsonl(folder / "cuts.jsonl", *(cut(f"c{start}", start, 2, *supervisions(start)) for start in (0, 1.0)))
    assert heard(cuts) == {"s0": ("0", [0, 1]), "s1": ("1", [1, 2])}
    assert report(cuts, ASR)["passed_over"]["supervisions that an earlier cut has too"] == 2


def test_shar_needs_no_shard_numbers(folder):
    jsonl(folder / "cuts.jsonl.gz", cut("c", 0, 1, {"start": 0, "duration": 1, "text": "One"}, source="", kind="shar"))
    tar(folder / "recording.tar", {"c.flac": ONE, "c.json": b"{}"})
    assert heard(folder) == {"c": ("One", [1])}


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}, REPLY]}


CHATS = {
    "sharegpt": {"conversations": [{"from": "human", "value": "What?", "audio": "a.flac"}, REPLY]},
    "audio of the row": {"messages": [QUESTION, REPLY], "audio": "a.flac"},
    "qwen marker": {
        "messages": [{"role": "user", "content": "<|audio_bos|><|AUDIO|><|audio_eos|>What?"}, REPLY],
        "audio": ["a.flac"],
    },
    "audio part": with_parts({"type": "audio", "audio": "a.flac"}),
    "audio_url part": with_parts({"type": "audio_url", "audio_url": {"url": "a.flac"}}),
    "bare part": with_parts({"type": "audio"}) | {"audios": ["a.flac"]},
    "base64 part": with_parts({"type": "input_audio", "input_audio": {"data": base64.b64encode(ONE).decode()}}),
}


@pytest.mark.parametrize("layout", CHATS)
def test_a_chat_rows_audio_reaches_its_turn(folder, layout):
    write_files(folder, {"a.flac": ONE})
    assert prepared(jsonl(folder / "t.jsonl", CHATS[layout])) == {"t-1": [("What?", [1]), ("That.", None)]}


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [QUESTION, REPLY], "clip": "a.flac"}, "'clip': it holds audio"),
        ({"messages": [QUESTION | {"voice": {"path": "a.flac"}}, REPLY]}, "'voice': it holds audio"),
        ({"messages": [QUESTION | {"audio": "a.flac"}, REPLY], "reply_audio": "a.flac"}, "'reply_audio': it holds"),
        ({"messages": [QUESTION | {"audio": {"array": [0.1]}}, REPLY]}, "sampling_rate"),
        ({"messages": [QUESTION, REPLY | {"content": "<|audio_start|>[AU0012]"}]}, "not understood"),
        ({"messages": [QUESTION, REPLY], "audio": ['{"path": "a.flac"}']}, "it holds JSON"),
        ({"messages": [QUESTION, REPLY] * 2, "audio": "a.flac"}, "1 files for 2 user turns"),
        (with_parts({"type": "audio", "audio": "a.flac", "offset": 3}), "one recording"),
        (with_parts({"type": "image", "image": "a.png"}), "expected a text part"),
        ({"prompt": "What?", "reply": "That.", "clip": "a.flac"}, "'clip': it holds audio"),
    ],
)
def test_audio_that_is_not_understood_makes_a_bad_row(folder, row, named):
    write_files(folder, {"a.flac": ONE})
    assert named in refused(jsonl(folder / "t.jsonl", row))


def slam_round(index, number, text):
    row = {"index": index, "round": number, "source_wav": f"{number}.flac", "source_text": text}
    return row | {"target_text": f"Reply {number}", "target_token": [number]}


def test_slam_omnis_rounds_are_one_dialogue_without_the_repeated_history(folder):
    write_files(folder, {"1.flac": ONE, "2.flac": TWO})
    second = "USER: Is it on? ASSISTANT: Yes. <USER>: Since when?"
    rows = [slam_round(7, 2, second), slam_round(8, 2, second), slam_round(7, 1, "<USER>: Is it on?")]
    turns = [("Is it on?", [1]), ("Reply 1", [1]), ("Since when?", [2]), ("Reply 2", [2])]
    assert list(prepared(jsonl(folder / "t.jsonl", *rows), "--max_skipped=0.5").values()) == [turns]
    assert "line 2: field 'round'" in refused(folder / "t.jsonl")


def test_tokens_that_never_reach_the_top_of_the_codebook_are_another_codecs(folder):
    write_files(folder, {"1.flac": ONE})
    rows = jsonl(folder / "t.jsonl", slam_round(1, 1, "Hi") | {"target_token": list(range(0, 4096, 32))})
    assert "cosyvoice1" in refusal("prepare", rows, "--out", folder / "unnamed")
    assert "none above 4064" in refused(rows, "--codec=cosyvoice2")
    assert report(rows, "--codec=cosyvoice1")["dialogues"] == 1


def test_tars_of_tokens_and_messages_are_named_by_a_brace_pattern(folder):
    tokens = io.BytesIO()
    np.save(tokens, np.array([3, 4]))
    messages = json.dumps({"messages": [{"role": "user", "content": "<audio>"}, REPLY]}).encode()
    tar(folder / "0.tar", {"a.json": b'{"text": "One", "mood": "calm"}', "a.npy": tokens.getvalue()})
    tar(folder / "1.tar", {"b.json": messages, "b.npy": tokens.getvalue(), "b.flac": TWO})
    tar(folder / "2.tar", {"c.txt": b"Not asked for"})
    pattern = folder / "{0..1}.tar"
    assert prepared(pattern, "--task=tts") == {
        "a": [("One", None), ("One", [3, 4])],
        "b": [(None, [2]), ("That.", [3, 4])],
    }
    assert report(pattern, "--task=tts")["passed_over"] == {"field mood": 1}
    assert "Give --codec" in refusal("prepare", pattern, "--out", folder / "unnamed", "--task=tts")
    assert "3.tar does not exist" in refused(folder / "{0..3}.tar", "--task=tts")


def test_our_own_shards_can_be_dealt_anew_but_only_for_their_codec(folder, tmp_path):
    write_files(folder, {"a.flac": ONE, "a.txt": "One", "b.flac": TWO, "b.txt": "Two"})
    report(folder, "--task=echo", "--shard_size=1")
    assert prepared(tmp_path / "out") == prepared(folder, "--task=echo")
    assert "not interchangeable" in refused(tmp_path / "out", "--codec=cosyvoice2")


def test_prepare_shows_how_it_understood_the_rows_and_counts_unused_fields(folder):
    write_files(folder, {"a.flac": ONE, "t.csv": "audio,text,mood,empty\na.flac,One,calm,\na.flac,Two,sad,\n"})
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        assert report(folder / "t.csv", ASR)["passed_over"] == {"field mood": 2}
    assert f"user       transcript 'One', audio {folder / 'a.flac'}\n    assistant  text 'One'" in shown.getvalue()


def by_split(out):
    catalogues = out.glob("*/dataset.json")
    return {
        path.parent.name: [each.turns[1].content for each in ShardSet.open(str(path.parent))] for path in catalogues
    }


def write_parquet(path, *texts):
    path.parent.mkdir(exist_ok=True)
    rows = [{"audio": {"bytes": ONE, "path": f"{text}.flac"}, "text": text} for text in texts]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def test_an_inputs_own_splits_stay_apart_and_a_fraction_is_taken_from_train(folder, tmp_path):
    write_parquet(folder / "data/train-00000-of-00001.parquet", *map(str, range(20)))
    write_parquet(folder / "data/test.clean-00000-of-00001.parquet", "test")
    write_parquet(folder / "data/extra-00000-of-00001.parquet", "extra")
    report(folder, ASR, "--val_fraction=0.3")
    found = by_split(tmp_path / "out")
    assert (found["test"], found["extra"]) == (["test"], ["extra"])
    assert sorted(found["train"] + found["val"], key=int) == list(map(str, range(20)))
    assert "a test split of its own" in refused(folder, ASR, "--test_fraction=0.1")
    assert "would be mixed" in refusal("synthesize", folder, ASR, "--out", tmp_path / "spoken", *BEEPS)
    result("prepare", *folder.glob("data/*"), "--out", tmp_path / "named", TONES, ASR)
    assert by_split(tmp_path / "named").keys() == {"train", "test", "extra"}
    write_parquet(folder / "stray.parquet", "stray")
    assert "stray.parquet, row 1 is in none of the splits" in refused(folder, ASR)


def test_a_split_column_is_obeyed_once_it_names_two(folder, tmp_path):
    (folder / "a.flac").write_bytes(ONE)
    table = folder / "rows.csv"
    table.write_text("audio,text,Split\na.flac,One,Train\na.flac,Two,train\n")
    result("prepare", table, "--out", tmp_path / "plain", TONES, ASR)
    assert ShardSet.open(str(tmp_path / "plain")).dialogues == 2
    table.write_text(table.read_text() + "a.flac,Three,dev\na.flac,Four,test\n")
    report(table, ASR)
    assert by_split(folder / "out") == {"train": ["One", "Two"], "val": ["Three"], "test": ["Four"]}
    table.write_text(table.read_text() + "a.flac,Five,\n")
    assert "line 6 is in none of the splits" in refused(table, ASR)


def test_files_that_name_no_split_are_not_mixed_with_a_test_split(folder):
    write_parquet(folder / "0.parquet", "One")
    write_parquet(folder / "test/0.parquet", "Two")
    assert "in none of the splits" in refused(folder, ASR)


@pytest.mark.parametrize(
    "texts",
    [
        {"train-clean/a.txt": "One", "dev/b.txt": "Two"},
        {"metadata.csv": "file_name,text\ntrain-clean/a.flac,One\ndev/b.flac,Two\n"},
    ],
)
def test_folders_that_name_splits_stay_apart(folder, tmp_path, texts):
    write_files(folder, {"train-clean/a.flac": ONE, "dev/b.flac": TWO, **texts})
    assert report(folder, ASR)["splits"] == {"train": 1, "val": 1}
    assert by_split(tmp_path / "out") == {"train": ["One"], "val": ["Two"]}


@pytest.mark.parametrize("name", ["t.tar", "t.parquet"])
def test_audio_that_changed_inside_a_file_is_noticed_but_a_copy_is_not(folder, tmp_path, name):
    def write(clip):
        clip = clip.ljust(max(len(ONE), len(TWO)), b"\0")
        if name == "t.tar":
            return tar(folder / name, {"a.flac": clip, "a.txt": b"Text"})
        return pyarrow.parquet.write_table(pyarrow.table({"audio": [clip], "text": ["Text"]}), folder / name)

    write(ONE)
    first = report(folder, ASR)
    before = contents(tmp_path / "out")
    shutil.move(shutil.copy(folder / name, tmp_path / "copy"), folder / name)
    assert report(folder, ASR) == first
    write(TWO)
    assert f"{name} has changed" in refusal("prepare", folder, "--out", tmp_path / "out", TONES, ASR)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("layout", ["parquet", "save_to_disk", "audiofolder"])
def test_what_the_datasets_library_writes_has_its_counts_texts_and_seconds(folder, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    texts = {"train": ["NA", 'He said "007",\nand left', "汉字"], "validation": ["Two"], "test": ["Three"]}
    lengths = {"train": 1, "validation": 2, "test": 3}
    splits = datasets.DatasetDict()
    for split, sentences in texts.items():
        clips = [{"bytes": seconds(0, lengths[split]), "path": f"{n}.flac"} for n in range(len(sentences))]
        table = datasets.Dataset.from_dict({"audio": clips, "sentence": sentences})
        splits[split] = table.cast_column("audio", datasets.Audio(decode=False))
        if layout == "parquet":
            splits[split].to_parquet(folder / f"data/{split}-00000-of-00001.parquet", batch_size=2)
        elif layout == "audiofolder":
            write_files(folder / split, {clip["path"]: clip["bytes"] for clip in clips})
            names = [clip["path"] for clip in clips]
            table.remove_columns("audio").add_column("file_name", names).to_csv(folder / split / "metadata.csv")
    if layout == "save_to_disk":
        splits.save_to_disk(folder, num_shards={"train": 2, "validation": 1, "test": 1})
    summary = report(folder, ASR)
    assert (summary["dialogues"], summary["skipped"], summary["audio_seconds"]) == (5, 0, 8)
    assert by_split(tmp_path / "out") == {"train": texts["train"], "val": ["Two"], "test": ["Three"]}


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("begin;stop_time", "1;2", []),
        ("start;end", "1,0;2,00", []),
        ("Start (s);End (s)", "1;2", ["--columns=start=Start (s),end=End (s)"]),
    ],
)
def test_a_stretch_is_cut_however_its_times_are_typed(folder, header, cells, options):
    (folder / "scale.flac").write_bytes(SCALE)
    (folder / "rows.csv").write_text(f"id;audio;text;{header}\na;scale.flac;One;{cells}\n")
    assert heard(folder / "rows.csv", *options) == {"a": ("One", [1])}


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("start_ms;end_ms", "1000;2000", "start=start_ms"),
        ("start;End (s)", "1;2", "end="),
        ("start;end", "1;2,000", "1.5"),
    ],
)
def test_times_that_are_not_understood_never_give_the_wrong_stretch(folder, header, cells, message):
    (folder / "scale.flac").write_bytes(SCALE)
    (folder / "rows.csv").write_text(f"audio;text;{header}\nscale.flac;One;{cells}\n")
    assert message in refused(folder / "rows.csv", ASR)


def test_embedded_audio_is_cut_when_asked_and_never_left_longer_than_its_times(folder):
    def table(name, audio):
        row = {"id": "a", "audio": {"bytes": audio, "path": "a.flac"}, "text": "One", "start": 1.0, "end": 2.0}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / name)
        return folder / name

    assert "--columns start=" in refused(table("whole.parquet", SCALE), ASR)
    wanted = {"a": ("One", [1])}
    assert (
        heard(folder / "whole.parquet", "--columns=start=start,end=end") == heard(table("cut.parquet", ONE)) == wanted
    )


@pytest.mark.parametrize("saved_as", ["to_parquet", "save_to_disk"])
def test_datasets_of_arrays_and_class_labels_keep_their_names_and_distinct_ids(folder, saved_as):
    import datasets

    samples, rate = soundfile.read(io.BytesIO(ONE))
    for name, label in (("a", 1), ("b", 0)):
        rows = datasets.Dataset.from_list([{"audio": {"array": samples, "sampling_rate": rate}, "label": label}])
        place = folder / name / ("rows.parquet" if saved_as == "to_parquet" else "")
        getattr(rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"])), saved_as)(place)
    assert list(heard(folder, "--columns=text=label").values()) == [("yes", [1]), ("no", [1])]

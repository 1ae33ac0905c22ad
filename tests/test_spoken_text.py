"""What `synthesize` speaks for a written text."""

import json

import pytest
import torch

from tests.support import command
from tests.support.batch_jobs import BEEPS, TONES, Beeper
from voicegraft.audio import Audio
from voicegraft.corpus.records import BadField, Message, Record
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.corpus.spoken_text import spoken_text
from voicegraft.corpus.voicing import Voicer

SPOKEN = {
    "That is **very** _good_ 👍🏽.": "That is very good.",
    "# Tea\n\n- boil the `water`\n- pour it!\n\n> ~~Never~~ stir": "Tea. boil the water. pour it! Never stir",
    "Steps:\n1. Boil\n2. Pour": "Steps: 1. Boil. 2. Pour",
    "See [the guide](https://example.org) and ![a kettle](k.png)<br><b>now</b>": "See the guide and a kettle now",
    "| Tea | Minutes |\n|---|---|\n| Green | 2 |": "Tea, Minutes. Green, 2",
    "```python\nboil()\n```\n---\nDone &amp; dusted 👨‍👩‍👧 🇫🇷": "boil(). Done & dusted",
    "请先烧**“水”**吧。": "请先烧“水”吧。",
    "It was cut **short": "It was cut short",
    "2*3*4 is 24": "2 \N{MULTIPLICATION SIGN} 3 \N{MULTIPLICATION SIGN} 4 is 24",
    "Press 1️⃣ now": "Press 1 now",
    "🎉": "",
}
PLAIN = [
    "42.",
    "-5 is less than 3 * 2, so a < b.",
    "Call snake_case_name on List<int>.",
    "[note]: hello",
    "We're #1 (at 5%)",
]


@pytest.mark.parametrize("written", [*SPOKEN, *PLAIN])
def test_marks_and_emoji_go_and_every_word_stays(written):
    assert spoken_text(written) == SPOKEN.get(written, written)


def test_the_judge_compares_with_what_was_spoken():
    judged = []
    voicer = Voicer(
        engine=Beeper(),
        reply_voice="a",
        user_voices=["b"],
        vet=lambda texts, audios: [judged.append(text) for text in texts],
    )
    voicer.complete(
        [Record("1", (Message("user", "*Hi* 👋"), Message("assistant", "See [this](https://example.org).")))]
    )
    assert judged == ["Hi", "See this."]


def test_a_user_who_is_misheard_starts_again_in_another_voice_and_a_reply_does_not():
    class Voices(Beeper):
        def say(self, text, voice, steady):
            return Audio(torch.ones(800), {"clear": 8000, "mumbling": 16000, "reply": 24000}[voice])

    def vet(texts, audios):
        pairs = zip(texts, audios, strict=True)
        is_garbled = [text == "Never" or (text, audio.rate) == ("Short", 16000) for text, audio in pairs]
        return [BadField("content", "garbled") if each else None for each in is_garbled]

    def dialogues(*texts):
        messages = tuple(Message(role, text) for role, text in zip(["user", "assistant"] * 2, texts, strict=False))
        return voicer.complete([Record(str(number), messages) for number in range(8)])

    voicer = Voicer(engine=Voices(), reply_voice="reply", user_voices=["clear", "mumbling"], vet=vet)
    assert {each[0].audio.rate for each in dialogues("Long", "Yes")} == {8000, 16000}
    rates = {tuple(turn.audio.rate for turn in each) for each in dialogues("Long", "Yes", "Short", "Yes")}
    assert rates == {(8000, 24000, 8000, 24000)}
    assert {type(each) for each in [*dialogues("Never", "Yes"), *dialogues("Long", "Never")]} == {BadField}


def test_shards_keep_the_written_text_beside_the_speech_of_the_spoken_one(tmp_path, capsys):
    rows = [{"prompt": "Go on.", "reply": reply} for reply in ("That is **very** good. 😀", "😀")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("synthesize", tmp_path / "in.jsonl", "--out", tmp_path / "spoken", *BEEPS, "--user_voices")
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("saying")]
    assert said == ["saying That is very good."]
    assert "nothing to say for '😀'" in (tmp_path / "spoken" / "dropped.txt").read_text()
    command("prepare", tmp_path / "spoken" / "manifest.jsonl", "--out", tmp_path / "shards", TONES)
    (dialogue,) = ShardSet.open(str(tmp_path / "shards"))
    assert dialogue.turns[1].content == rows[0]["reply"]

"""A text LLM that is given ears: real Whisper and real SmolLM2, under a voice with random weights."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.support import exchange, speech, tone
from tests.support.modules import build_prime, prime_example
from tests.support.serving import serving, wav
from tests.support.speech_models import prime_model
from voicegraft.backbones import TranscribingBackbone, WhisperBackbone
from voicegraft.backbones.conformance import check_backbone
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.evaluation.replying import Case, answer
from voicegraft.generation import ReplyOptions, SavedModel, TextChunk, UnusableSample

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def backbone():
    return TranscribingBackbone(LLM, recogniser="openai/whisper-tiny")


@pytest.fixture(scope="module")
def user():
    return next(iter(ShardSet.open("packaged:test"))).turns[0]


def test_it_passes_the_conformance_suite(backbone):
    check_backbone(backbone)


def test_a_reply_goes_by_what_is_heard_and_is_the_untouched_llms(backbone, user):
    model = prime_model(build_prime(backbone=backbone))
    mislabelled = replace(user, transcript="Something else.")
    options = ReplyOptions(max_text_tokens=6, max_seconds=0.2)
    first, *_, reply = model.conversation(options).stream(mislabelled)
    assert first == TextChunk(user.transcript, "transcript", is_reply=False)
    assert reply.parts[0] == ("transcript", user.transcript)
    assert reply.text_ids == model.conversation(options).reply(user.transcript).text_ids
    dialogue = Dialogue("x", (mislabelled, Turn("assistant", "Yes.")))
    (evaluated,) = answer(model, options, [Case(number=0, source="test", dialogue=dialogue)])
    assert evaluated.reply.text_ids == reply.text_ids and model.text_is_preserved(evaluated.history, reply)
    with pytest.raises(UnusableSample, match="at most 30 s"):
        model.conversation().reply(tone(31))


def test_training_reads_the_stored_transcript_and_listens_only_without_one(backbone, user):
    module = build_prime(backbone=backbone)
    _, reply = exchange("", "Yes.", speech(8))

    def tokens(turn):
        return prime_example(module, (turn, reply), 4).encoding.content.contexts[0].passage.token_ids

    unreadable = Clip(b"no sound", "flac", 1.0)
    assert tokens(replace(user, clip=unreadable)) == tokens(Turn("user", user.transcript))
    assert tokens(replace(user, transcript=None)) == tokens(Turn("user", user.transcript))


def test_the_page_says_what_whisper_takes_before_one_tries(tmp_path, page):
    module = build_prime(backbone=WhisperBackbone())
    SavedModel(module.card(), module.network.state_dict()).export(tmp_path / "echo")
    with serving(tmp_path / "echo") as server:
        page.goto(server.url)
        expect(page.locator("#about")).to_have_text(
            "The model is echo. It repeats what you say. It takes speech of up to 30 s, and no typed text. "
            "It takes each turn by itself."
        )
        expect(page.get_by_label("Message")).to_be_hidden()
        page.set_input_files("#file", {"name": "long.wav", "mimeType": "audio/wav", "buffer": wav(tone(130).samples)})
        expect(page.locator(".error")).to_contain_text("longer than 30 s")

"""What DrVoice computes, through the training path and the decoding path."""

import random
from dataclasses import astuple

import pytest
import torch

from tests.support import exchange, scripted, speech, tone
from tests.support.language_models import saved_backbone
from tests.support.modules import (
    DRVOICE_VARIANTS,
    build_drvoice,
    drvoice_batch,
)
from tests.support.speech_models import drvoice_model
from voicegraft.backbones import CausalLMBackbone
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation import ReplyOptions
from voicegraft.methods.drvoice import HeadInputs
from voicegraft.methods.drvoice.patterns import PATTERNS
from voicegraft.training.schedule import Stage


def spoken_exchange(prompt, reply, frames, seconds=0.5, seed=0):
    user = Turn("user", transcript=prompt, clip=Clip.from_audio(tone(seconds, pitch=300 + 90 * seed)))
    return user, Turn("assistant", reply, tokens=speech(frames, seed, 2), speaker="ann")


def three_turns():
    return [
        spoken_exchange("hello", "hi", 41, seed=1),  # speech outlasts its text, and its end token is in slot 3
        spoken_exchange("and then?", "a much longer reply", 2, seconds=4.3, seed=2),  # the reverse, after a long clip
        spoken_exchange("bye", "so long", 15, seed=3),  # the end token has a group to itself
    ]


def losses(module, *dialogues, sample=0):
    batch = drvoice_batch(module, *dialogues)
    with torch.no_grad():
        loss = module.score(batch)[0]
    return [loss[(batch.target_terms == term) & (batch.target_samples == sample)] for term in (0, 1)]


def check_decoding(module, pattern):
    turns, parts = three_turns(), PATTERNS[pattern].parts
    texts = [
        [(part, user.transcript if part == "transcript" else reply.content) for part in parts] for user, reply in turns
    ]
    text_choices = [token for turn in texts for _, text in turn for token in module.parts.llm.reply_ids(text)]
    speech_choices = [code for _, reply in turns if "joint" in parts for code in [*(reply.tokens % 16).tolist(), 16]]
    (text, text_logits), (sound, speech_logits) = scripted(text_choices), scripted(speech_choices)
    conversation = drvoice_model(module).conversation(
        ReplyOptions(pattern=pattern, text_sampling=text, speech_sampling=sound)
    )

    for (user, wanted), wanted_parts in zip(turns, texts, strict=True):
        reply = conversation.reply(user)
        assert (list(reply.parts), reply.stop_reason) == (wanted_parts, "end")
        assert reply.speech_tokens.tolist() == (wanted.tokens.tolist() if "joint" in parts else [])
    streams = zip((text_logits, speech_logits), (text_choices, speech_choices), losses(module, turns), strict=True)
    for logits, choices, forced in streams:
        decoded = torch.tensor([-row.log_softmax(0)[choice] for row, choice in zip(logits, choices, strict=True)])
        torch.testing.assert_close(decoded, forced, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_cached_decoding_equals_teacher_forcing_and_loses_nothing_of_either_stream(pattern):
    check_decoding(build_drvoice(pattern), pattern)


@pytest.mark.parametrize("variant", DRVOICE_VARIANTS)
def test_cached_decoding_equals_teacher_forcing_in_each_variant(variant):
    check_decoding(build_drvoice("STC", **DRVOICE_VARIANTS[variant]()), "STC")


@pytest.mark.parametrize(("architecture", "traits"), [("granite", (True, False)), ("gemma2", (False, False))])
def test_llms_that_scale_logits_or_attend_in_windows_decode_as_they_train_and_do_not_leak(
    tmp_path, architecture, traits
):
    module = build_drvoice(
        "STC", llm=saved_backbone(tmp_path, architecture), speech_head_lm=CausalLMBackbone(str(tmp_path))
    )
    assert astuple(module.network.traits) == traits
    check_decoding(module, "STC")
    turns, other = three_turns(), [spoken_exchange("x", "other", 3)]
    torch.testing.assert_close(losses(module, other, turns, sample=1), losses(module, turns), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("variant", DRVOICE_VARIANTS)
def test_a_batch_of_text_or_of_nothing_gives_every_weight_a_gradient(variant):
    module = build_drvoice("T2T", **DRVOICE_VARIANTS[variant]()).train()
    for batch in (drvoice_batch(module, [exchange("q", "a")]), module.layout.collate([])):
        module.zero_grad()
        module.score(batch)[0].sum().backward()
        assert [
            name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None
        ] == []


@pytest.mark.parametrize("variant", ["pretrained head", "trained encoder"])
def test_packed_dialogues_cannot_affect_each_other(variant):
    module, turns = build_drvoice("S2M", **DRVOICE_VARIANTS[variant]()), three_turns()
    others = [[spoken_exchange("x" * n, "other", 3 + n, seed=n)] for n in range(1, 12)]
    packed = losses(module, *others[:5], turns, *others[5:], sample=5)
    torch.testing.assert_close(packed, losses(module, turns), atol=2e-4, rtol=2e-4)


def test_the_llm_runs_at_five_hertz():
    module = build_drvoice("S2M")
    user, _ = spoken_exchange("q", "a", 1, seconds=4.3)
    ten_seconds = Turn("assistant", "a", tokens=speech(125, codebooks=2))  # 250 tokens: 10 s at the papers' 25 Hz
    batch = drvoice_batch(module, [(user, ten_seconds)])
    assert (len(batch.inputs.heard_at), len(batch.targets.speaking_at)) == (22, 51)


def test_a_clip_longer_than_the_encoders_window_is_heard_to_its_end():
    module = build_drvoice("S2T")
    quiet_end = tone(4.3)
    quiet_end.samples[-3000:] = 0
    users = [Turn("user", clip=Clip.from_audio(audio)) for audio in (tone(4.3), quiet_end)]
    one, other = (losses(module, [(user, Turn("assistant", "a"))])[0] for user in users)
    assert not torch.allclose(one, other, atol=1e-4)


@pytest.mark.parametrize(("conditioning", "first_change"), [(True, 10), (False, 15)])
def test_speech_sees_the_text_of_its_own_step_only_with_text_conditioning(conditioning, first_change):
    module = build_drvoice("T2M", text_conditioning=conditioning)
    one, other = (losses(module, [exchange("q", text, speech(20, 0, 2))])[1] for text in ("abcdefg", "abcdXYZ"))
    assert (~torch.isclose(one, other, atol=1e-5)).nonzero()[0] == first_change  # step 4 speaks group 2


@pytest.mark.parametrize(("head", "first_change"), [("refined", 7), ("parallel", 10)])
def test_only_the_refined_head_sees_earlier_tokens_of_its_group(head, first_change):
    module, tokens = build_drvoice("T2M", head_kind=head), speech(20, 0, 2)
    changed = tokens.clone()
    changed[6] = (tokens[6] + 1) % 16
    one, other = (losses(module, [exchange("q", "text", each)])[1] for each in (tokens, changed))
    assert (~torch.isclose(one, other, atol=1e-6)).nonzero().flatten().tolist()[:2] == [6, first_change]


@pytest.mark.parametrize(
    ("transcript", "clip", "tokens", "allowed"),
    [
        (True, True, True, set(PATTERNS)),
        (False, True, True, {"S2M", "S2T", "SAC"}),
        (True, True, False, {"S2T", "T2T"}),
        (True, False, True, {"T2M", "T2T"}),
    ],
)
def test_a_sample_is_drawn_only_into_patterns_that_its_fields_allow(transcript, clip, tokens, allowed):
    user = Turn("user", transcript="q" if transcript else None, clip=Clip.from_audio(tone()) if clip else None)
    dialogue = Dialogue("x", (user, Turn("assistant", "a", tokens=speech(3, 0, 2) if tokens else None)))
    layout = build_drvoice().layout
    assert {layout.encode(dialogue, Stage(), random.Random(seed)).content.pattern for seed in range(60)} == allowed


def test_the_default_pattern_follows_the_input_and_others_are_refused():
    model, heard = drvoice_model(build_drvoice()), Turn("user", clip=Clip.from_audio(tone()))
    for user, pattern in ((heard, "S2M"), (Turn("user", "typed"), "T2M")):
        conversation = model.conversation(ReplyOptions(max_text_tokens=2, max_seconds=0.2))
        conversation.reply(user)
        assert conversation.pattern == pattern
    with pytest.raises(UnusableSample, match="T2M needs text"):
        model.conversation(ReplyOptions(pattern="T2M")).reply(heard)
    with pytest.raises(VoicegraftError, match="trained on S2T"):
        drvoice_model(build_drvoice("S2T")).conversation(ReplyOptions(pattern="STC"))


def test_history_dropout_hides_earlier_speech_only_in_training():
    def losses(module, seed):
        tokens = torch.cat([speech(6, seed, codebooks=2), speech(1, codebooks=2)])
        return module.score(drvoice_batch(module, [exchange("q", "yes", tokens)])).loss[-3:]

    module = build_drvoice("T2M", history_dropout=1.0)
    assert not torch.allclose(losses(module, 1), losses(module, 2))
    torch.testing.assert_close(losses(module.train(), 1), losses(module, 2))


@pytest.mark.parametrize(
    "setting", [{"state_scale": 0.5}, {"state_dropout": 0.5}, {"history_scale": 2}, {"slot_embedding": True}]
)
def test_each_of_the_heads_inputs_changes_the_speech_loss_and_not_the_texts(setting):
    plain, changed = (build_drvoice("T2M", head_inputs=HeadInputs(**each)).train() for each in ({}, setting))
    changed.load_state_dict(plain.state_dict(), strict=False)
    batch = drvoice_batch(plain, [exchange("q", "a", speech(3, codebooks=2))])
    is_same = torch.isclose(plain.score(batch).loss, changed.score(batch).loss)
    assert is_same[:2].all() and not is_same[2:].any()


def test_codebook_weights_weigh_speech_and_not_text():
    module = build_drvoice("T2M", codebook_weights=[3])
    scores = module.score(drvoice_batch(module, [exchange("q", "a", speech(2, codebooks=2))]))
    assert (scores.weighted_loss / scores.loss).round().tolist() == [1, 1, 3, 1, 3, 1, 3]

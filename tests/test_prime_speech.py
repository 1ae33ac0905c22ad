"""What PRIME-Speech computes, through the training path and the decoding path."""

import random

import pytest
import torch

from tests.support import exchange, scripted, speech
from tests.support.modules import (
    build_prime,
    prime_example,
)
from tests.support.speech_models import prime_model
from voicegraft.backbones import Modality
from voicegraft.corpus.dialogue import Turn
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.generation import ReplyOptions, Sampling


def losses(module, rows, k):
    """Each target's loss in the order of speech. A row is a list of dialogues, each a list of samples."""
    batch = module.layout.collate(
        [[[prime_example(module, s, k) for s in dialogue] for dialogue in row] for row in rows]
    )
    with torch.no_grad():
        loss = module.score(batch)[0]
    return loss[(torch.cat(batch.steps_by_slot) * 4 + batch.target_terms).argsort()]


def decode(module, turns, k, **options):
    """The same losses from the cached loop, made to say the given replies, and those replies."""
    size = module.codec.codebook_size
    text, _ = scripted([token for _, reply in turns for token in module.backbone.reply_ids(reply.content)])
    choices = [choice for _, reply in turns for choice in [*(reply.tokens % size).tolist(), size]]
    sound, logits = scripted(choices)
    conversation = prime_model(module).conversation(
        ReplyOptions(k, text_sampling=text, speech_sampling=sound, **options)
    )
    replies = [conversation.reply(user) for user, _ in turns]
    return torch.stack([-row.log_softmax(0)[choice] for row, choice in zip(logits, choices, strict=True)]), replies


def three_turns(codebooks=1, **assistant):
    return [
        exchange("hello", "hi", speech(21, 1, codebooks), **assistant),  # speech outlasts its text
        exchange("and then?", "a much longer reply", speech(3, 2, codebooks), **assistant),  # and the reverse
        exchange("bye", "so long", speech(12, 3, codebooks), **assistant),
    ]


@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize(("codebooks", "audio_reset"), [(1, True), (3, True), (2, False)])
def test_cached_decoding_equals_teacher_forcing(k, codebooks, audio_reset):
    module = build_prime(codebooks, audio_reset=audio_reset, speakers=["ann", "bo"])
    turns = three_turns(codebooks, speaker="bo")
    decoded, replies = decode(module, turns, k, speaker="bo")
    torch.testing.assert_close(decoded, losses(module, [[turns]], k), atol=1e-4, rtol=1e-4)
    real_dialogue = tuple(turn for pair in turns for turn in pair)
    torch.testing.assert_close(decoded, losses(module, [[[real_dialogue]]], k), atol=1e-4, rtol=1e-4)
    for reply, (_, wanted) in zip(replies, turns, strict=True):
        assert (reply.text, reply.speech_tokens.tolist()) == (wanted.content, wanted.tokens.tolist())


def test_a_turn_longer_than_the_first_cache_decodes_the_same():
    module, turns = build_prime(), [exchange("go", "a reply of many bytes", speech(300))]
    torch.testing.assert_close(decode(module, turns, 1)[0], losses(module, [[turns]], 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_speech_at_a_step_does_not_see_that_steps_text_or_any_later(k):
    module, tokens = build_prime(), speech(40)
    one, other = (losses(module, [[[exchange("q", text, tokens)]]], k) for text in ("abcdefg", "abcXYZW"))
    torch.testing.assert_close(one[: 4 * k], other[: 4 * k])  # step 3 picks the first letter that differs
    assert not torch.allclose(one[4 * k : 5 * k], other[4 * k : 5 * k], atol=1e-3)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_a_token_sees_neither_its_own_block_nor_later_speech(k):
    module, tokens = build_prime(), speech(40)
    changed = tokens.clone()
    changed[8] = (tokens[8] + 1) % 16
    one, other = (losses(module, [[[exchange("q", "text", each)]]], k) for each in (tokens, changed))
    differs = ~torch.isclose(one, other, atol=1e-5)
    assert differs[: 8 + k].nonzero().flatten().tolist() == [8]
    assert differs[8 + k]


def test_dialogues_in_a_row_cannot_affect_each_other():
    module, turns = build_prime(), three_turns()
    assert module.backbone.isolates_packed_dialogues
    alone = losses(module, [[turns]], 4)
    before, after = [exchange("other", "words", speech(9, 7))], [exchange("x", "y", speech(30, 8))]
    packed = losses(module, [[before, turns, after], [after]], 4)
    torch.testing.assert_close(packed[10 : 10 + len(alone)], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("audio_reset", [True, False])
def test_a_later_turn_sees_earlier_text_and_only_without_the_reset_earlier_audio(audio_reset):
    module, last = build_prime(audio_reset=audio_reset), exchange("next", "fine", speech(8))

    def second_turn(text, tokens):
        return losses(module, [[[exchange("q", text, tokens), last]]], 2)[-9:]

    usual = second_turn("one", speech(10, 1))
    assert not torch.allclose(usual, second_turn("two", speech(10, 1)), atol=1e-3)
    assert torch.allclose(usual, second_turn("one", speech(17, 2)), atol=1e-4) == audio_reset


@pytest.mark.parametrize("seed", range(10))
def test_mtp_targets_never_cross_a_turn(seed):
    module, rng = build_prime(), random.Random(seed)
    replies = [(speech(rng.randint(1, 13), rng.randrange(99)), rng.choice([1, 2, 4])) for _ in range(5)]
    batch = module.layout.collate([[[prime_example(module, exchange("q", "a", tokens), k) for tokens, k in replies]]])
    steps = torch.cat(batch.steps_by_slot)
    first = 0
    for sample, ((tokens, k), length) in enumerate(zip(replies, batch.span_lengths, strict=True)):
        own = (steps >= first) & (steps < first + length)
        place = (steps[own] - first) * k + batch.target_terms[own]
        assert sorted(place.tolist()) == list(range(len(tokens) + 1))
        assert batch.targets.tokens[own][place.argsort()].tolist() == [*tokens.tolist(), 16]
        assert set(batch.target_samples[own].tolist()) == {sample}
        assert batch.steps.previous_block[first].tolist() == [-1] * 4
        first += length


@pytest.mark.parametrize("slot", range(4))
def test_the_end_token_is_learned_and_obeyed_in_every_slot(slot):
    module, tokens = build_prime(), speech(8 + slot)
    batch = module.layout.collate([[[prime_example(module, exchange("q", "", tokens), 4)]]])
    assert batch.target_terms[batch.targets.tokens == 16].tolist() == [slot]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        module.score(batch)[0].mean().backward()
        optimizer.step()
    text, _ = scripted(module.backbone.reply_ids(""))
    reply = prime_model(module).conversation(ReplyOptions(4, text_sampling=text)).reply(Turn("user", "q"))
    assert (reply.speech_tokens.tolist(), reply.stop_reason) == (tokens.tolist(), "end")


def test_sampled_speech_keeps_to_the_codebook_that_is_due_and_ends_between_frames():
    model = prime_model(build_prime(codebooks=3))
    for seed in range(8):
        options = ReplyOptions(4, speech_sampling=Sampling(temperature=3), seed=seed, max_text_tokens=2)
        tokens = model.conversation(options).reply(Turn("user", "q")).speech_tokens
        assert (tokens // 16).tolist() == [0, 1, 2] * (len(tokens) // 3)


@pytest.mark.parametrize(
    ("choices", "reason", "frames"),
    [([3, 4, 5, 6, 7] * 99, "repetition", 100), (speech(999).tolist(), "speech_length", 125)],
)
def test_speech_that_never_ends_is_stopped_with_a_reason(choices, reason, frames):
    module = build_prime()
    options = ReplyOptions(
        text_sampling=scripted(module.backbone.reply_ids("hi"))[0], speech_sampling=scripted(choices)[0]
    )
    reply = prime_model(module).conversation(options).reply(Turn("user", "q"))
    assert (reply.stop_reason, len(reply.speech_tokens)) == (reason, frames)


def test_a_new_head_predicts_the_same_first_slot_at_every_block_size():
    module = build_prime(as_initialised=True)
    first = [losses(module, [[[exchange("q", "a", speech(9))]]], k)[0] for k in (1, 2, 4)]
    torch.testing.assert_close(torch.stack(first), first[0].expand(3))


def test_text_noise_acts_only_in_training_and_spares_the_first_step():
    rows, plain, noisy = [[[exchange("q", "some words", speech(12))]]], build_prime(), build_prime(text_noise=1.0)
    torch.testing.assert_close(losses(noisy, rows, 1), losses(plain, rows, 1))
    same = torch.isclose(losses(noisy.train(), rows, 1), losses(plain, rows, 1), atol=1e-5)
    assert same[0] and not same[2:].any()


def test_the_modality_mask_labels_every_position():
    module = build_prime()
    short, long = (prime_example(module, exchange("q", text, speech(2)), 1) for text in ("a", "abc"))
    prompt, reply, padding = [Modality.PROMPT_TEXT] * 4, [Modality.REPLY], [Modality.PADDING]
    assert module.layout.collate([[[short]], [[long]]]).modality.tolist() == [
        prompt + reply * 2 + padding * 2,
        prompt + reply * 4,
    ]


def test_an_empty_batch_gives_every_weight_a_gradient():
    module = build_prime(codebooks=2).train()
    module.score(module.layout.collate([]))[0].sum().backward()
    assert [name for name, weight in module.named_parameters() if weight.grad is None or weight.grad.any()] == []


def test_an_untrained_k_a_reply_without_speech_and_a_long_prompt_are_refused():
    module = build_prime()
    with pytest.raises(VoicegraftError, match=r"--k 2.*\[1, 4\]"):
        prime_model(module, [4, 1]).conversation(ReplyOptions(k=2))
    with pytest.raises(UnusableSample, match="no reply has speech"):
        prime_example(module, exchange("q", "only text"), 1)
    with pytest.raises(UnusableSample, match="longer than the model's 8192 positions"):
        prime_model(module).conversation().reply(Turn("user", "x" * 9000))

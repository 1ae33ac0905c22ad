"""Spelling and the CTC loss: their bytes in any script, and what they change in training and decoding."""

import itertools
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch.nn.functional import ctc_loss
from transformers import PreTrainedTokenizerFast

from tests.support import exchange, scripted, speech
from tests.support.modules import build_prime, prime_example
from tests.support.speech_models import prime_model
from voicegraft.backbones import CausalLMBackbone, TinyBackbone, WhisperBackbone
from voicegraft.backbones.token_bytes import TokenSpeller
from voicegraft.generation import ReplyOptions
from voicegraft.methods.prime_speech.spelling import CTCHead, CTCTargets, Transcript, audible_bytes

TEXTS = ["It's a naïve café.", "Привет, мир", "我们学习汉语", "मेरा काम", "வணக்கம் 👋"]


@pytest.mark.parametrize(
    "make", [TinyBackbone, lambda: CausalLMBackbone("HuggingFaceTB/SmolLM2-135M-Instruct"), WhisperBackbone]
)
def test_the_bytes_of_a_replys_tokens_are_the_reply(make):
    backbone = make()
    for text in TEXTS:
        assert b"".join(map(backbone.token_bytes, backbone.reply_ids(text))).decode().lstrip() == text


def sentencepiece():
    pieces = ["▁", "a", "t", "▁a", "▁t", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(
        models.BPE(dict(zip(pieces, itertools.count())), [("▁", "a"), ("▁", "t")], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer, "ta 汉", [b" t", b"a", b" ", b"\xe6", b"\xb1", b"\x89"]


def wordpiece():
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "speak": 1, "##ing": 2, "мир": 3, "[UNK]": 4}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer, "speaking мир", [b" speak", b"ing", " мир".encode()]


@pytest.mark.parametrize("make", [sentencepiece, wordpiece])
def test_other_kinds_of_tokenizer_are_spelled_with_their_spaces(make):
    inner, text, wanted = make()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    spell = TokenSpeller(tokenizer.decode, tokenizer.encode("a"), tokenizer)
    assert list(map(spell, tokenizer.encode(text))) == wanted


def test_only_what_can_be_heard_is_spelled():
    assert audible_bytes("**It’s** 5 — OK? 👋") == b"its 5 ok"  # noqa: RUF001
    assert audible_bytes("मेरा काम।").decode() == "मेरा काम"


def test_a_script_with_many_bytes_gets_more_frames_and_an_impossible_text_none():
    def splits(text):  # said in a second
        transcript = Transcript.fitting(audible_bytes(text), steps=12, steps_a_second=12.5)
        return transcript and transcript.splits

    assert [splits(text) for text in ("fifteen letters", "வணக்கம் உலகமே வாழ்க", "ab" * 60, "...")] == [3, 7, None, None]


def test_each_replys_ctc_loss_is_torchs_own_and_correct_means_spelled():
    rng = random.Random(0)
    head = CTCHead(width=3 * 256, most_splits=3)
    head.requires_grad_(False).weight.data = torch.eye(3 * 256)
    for _ in range(30):
        replies = [(range(0, 3), Transcript(b"ab", rng.choice([1, 2]))), (range(4, 6), Transcript(b"aa", 3))]
        paths = torch.tensor(rng.choices([0, 0, ord("a"), ord("b")], k=18)).view(6, 3)
        logits = 5 * torch.nn.functional.one_hot(paths, 256).float()
        scores = head(logits.flatten(1), CTCTargets.of(replies))
        for (steps, (text, splits)), loss, correct in zip(replies, scores.loss, scores.correct, strict=True):
            own = logits[steps, :splits].flatten(0, 1)
            assert loss == pytest.approx(ctc_loss(own.log_softmax(1), torch.tensor(list(text)), [len(own)], [2]).item())
            assert bool(correct) == (bytes(key for key, _ in itertools.groupby(own.argmax(1).tolist()) if key) == text)


def batch_of(module, *turns):
    return module.layout.collate([[[prime_example(module, each, 4)] for each in turns]] if turns else [])


def test_decoding_reads_the_spelling_that_training_does():
    module = build_prime(spelling_bytes=4, ctc_weight=1)
    user, reply = exchange("hello", "héllo there", speech(60))
    batch = batch_of(module, (user, reply))
    trained = module.score(batch).loss[:-1][(torch.cat(batch.steps_by_slot) * 4 + batch.target_terms[:-1]).argsort()]
    choices = [*reply.tokens.tolist(), 16]
    sound, logits = scripted(choices)
    text, _ = scripted(module.backbone.reply_ids(reply.content))
    prime_model(module).conversation(ReplyOptions(4, text_sampling=text, speech_sampling=sound)).reply(user)
    decoded = torch.stack([-row.log_softmax(0)[choice] for row, choice in zip(logits, choices, strict=True)])
    torch.testing.assert_close(decoded, trained, atol=1e-4, rtol=1e-4)
    module.network.spelling.byte_embedding.weight.data[0xC3] += 1  # the first byte of é
    changed = module.score(batch).loss[:-1][(torch.cat(batch.steps_by_slot) * 4 + batch.target_terms[:-1]).argsort()]
    assert torch.equal(changed[:8], trained[:8]) and not torch.allclose(changed[8:12], trained[8:12])


def test_packed_replies_have_the_losses_of_each_alone_and_an_empty_batch_reaches_every_weight():
    module = build_prime(spelling_bytes=4, ctc_weight=1, pointer_bytes=6)
    turns = [exchange("q", text, speech(frames)) for text, frames in (("one", 20), ("?", 9), ("третий", 31))]
    batch = batch_of(module, *turns)
    is_ctc = batch.target_terms == list(module.terms).index("ctc")
    for number in (0, 2):
        alone = module.score(batch_of(module, turns[number])).loss
        torch.testing.assert_close(
            module.score(batch).loss[batch.target_samples == number], alone, atol=1e-4, rtol=1e-4
        )
    assert batch.target_samples[is_ctc].tolist() == [0, 2]
    module.score(batch_of(module)).weighted_loss.sum().backward()
    assert all(weight.grad is not None for weight in module.parameters())

"""The pointer: its windows, the alignment that places it in training, and decoding that follows it."""

import random

import pytest
import torch

from tests.support import exchange, scripted, speech
from tests.support.modules import build_prime, prime_example
from tests.support.speech_models import prime_model
from voicegraft.generation import ReplyOptions
from voicegraft.methods.prime_speech.pointer import MOST_ADVANCE, Pointer, Reading


def test_a_window_tells_the_texts_ends_from_what_is_not_yet_written():
    assert Pointer(1, 1).window(b"Hi", is_whole=False, size=6) == b"\0Hi\xff\xff\xff\x02"
    assert Pointer(4, 0).window(b"Hi there", is_whole=True, size=6) == b" there\x01"
    assert Pointer(9, 3).window(b"Hi there", is_whole=True, size=6) == b"e\0\0\0\0\0\x04"


def test_the_pointer_moves_by_the_median_and_not_by_the_likeliest_advance():
    assert Pointer(5, 0).moved(torch.tensor([0.4, 0.3, 0.3]).log()) == Pointer(6, 1)


def test_the_pointer_moves_on_although_no_single_short_step_makes_that_likely():
    pointer = Pointer()
    advances = []
    for _ in range(8):
        pointer = pointer.moved(torch.tensor([0.8, 0.05, 0.15]).log())
        advances.append(pointer.advance)
    assert advances == [0, 0, 0, 2, 0, 0, 0, 2]


def log_probs(frames):
    """Each frame is sure of one character, with a dot for the blank."""
    labels = torch.tensor(list(frames.replace(".", "\0").encode()))
    return (20.0 * torch.nn.functional.one_hot(labels, 256)).log_softmax(dim=1)


def test_each_step_points_past_the_last_letter_that_it_says():
    reading = Reading.of([b"Hi", b",", b" all", b"."], steps=5, steps_a_second=12.5)
    pointers = reading.pointers(log_probs("...hhi...al.l.."))
    assert [pointer.place for pointer in pointers] == [0, 2, 2, 6, 7, 7]
    assert [pointer.advance for pointer in pointers] == [0, 2, 0, 4, 1, 0]


@pytest.mark.parametrize("k", [1, 2, 3])
def test_a_reply_is_aligned_alike_at_every_block_size(k):
    module = build_prime(pointer_bytes=9)
    turns = exchange("hello", "Hello there, you.", speech(71))

    def aligned(block_size):
        batch = module.layout.collate([[[prime_example(module, turns, block_size)]]])
        alignment = module.network.pointer.aligner(batch.pointer_targets, 9)
        # The place that has been reached after each number of speech tokens, from the second step on.
        places = alignment.advances.cumsum(dim=0)[:-1].tolist()
        return alignment.scores.loss, {(step + 2) * block_size: place for step, place in enumerate(places)}

    full_loss, full_places = aligned(4)
    loss, places = aligned(k)
    torch.testing.assert_close(loss, full_loss)
    shared = places.keys() & full_places.keys()
    assert len({places[tokens] for tokens in shared}) > 2
    assert all(places[tokens] == full_places[tokens] for tokens in shared)


@pytest.mark.parametrize("value", [0.0, float("nan"), -float("inf")])
def test_pointers_stay_in_the_text_whatever_the_aligner_gives(value):
    rng = random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices(["a", "a", " ", "汉", "-" * 40], k=rng.randint(1, 12))).encode()
        if reading := Reading.of([text], steps := rng.randint(1, 20), 12.5):
            scores = torch.randn(steps * reading.transcript.splits, 256).log_softmax(dim=1) + value
            pointers = reading.pointers(scores)
            assert len(pointers) == steps + 1 and pointers[-1].place <= len(text)
            assert all(0 <= pointer.advance <= MOST_ADVANCE for pointer in pointers)


@pytest.mark.parametrize("k", [1, 4])
def test_decoding_reads_the_windows_that_training_does(k, monkeypatch):
    module = build_prime(pointer_bytes=9, spelling_bytes=2, history_scale=3)
    user, reply = exchange("hello", "Héllo, you.", speech(70))
    batch = module.layout.collate([[[prime_example(module, (user, reply), k)]]])
    terms = batch.target_terms
    loss = module.score(batch).loss.detach()
    trained = loss[terms < 4][(torch.cat(batch.steps_by_slot) * 4 + terms[terms < 4]).argsort()]
    advances = iter(module.network.pointer.aligner(batch.pointer_targets, 9).advances.tolist())
    advance_losses = []

    def as_aligned(pointer, logits):
        advance_losses.append(-logits.log_softmax(0)[advance := next(advances)])
        return Pointer(pointer.place + advance, advance)

    monkeypatch.setattr(Pointer, "moved", as_aligned)
    choices = [*reply.tokens.tolist(), 16]
    sound, logits = scripted(choices)
    text, _ = scripted(module.backbone.reply_ids(reply.content))
    prime_model(module).conversation(ReplyOptions(k, text_sampling=text, speech_sampling=sound)).reply(user)
    decoded = torch.stack([-row.log_softmax(0)[choice] for row, choice in zip(logits, choices, strict=True)])
    torch.testing.assert_close(decoded, trained, atol=1e-4, rtol=1e-4)
    is_advance = terms == list(module.terms).index("advance")
    torch.testing.assert_close(torch.stack(advance_losses), loss[is_advance], atol=1e-4, rtol=1e-4)


def test_the_counts_that_normalise_the_loss_are_those_of_the_batch():
    module = build_prime(pointer_bytes=6, ctc_weight=1)
    turns = [exchange("q", text, speech(frames)) for text, frames in (("one", 20), ("?", 9), ("a" * 99, 5))]
    examples = [prime_example(module, each, 4) for each in turns]
    counted = torch.tensor([example.encoding.term_counts for example in examples]).sum(dim=0)
    assert counted[4:].tolist() == [1, 1, 6]
    assert torch.equal(module.layout.collate([[[each] for each in examples]]).target_terms.bincount(), counted)

"""`data.transforms`: augmentation and filters, under which a run stays repeatable."""

import json
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback

from tests.support import corpus, dialogues, refusal, result, tone
from tests.support.cluster import Run, assert_same_state
from tests.support.stock import Parts, saved
from tests.support.streams import examples, lane_steps, planned
from voicegraft.backbones import WhisperBackbone
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.datamodules import AddNoise, CacheSettings, DialogueDataModule, Source
from voicegraft.datamodules.transforms import transformed
from voicegraft.errors import VoicegraftError

NOISE = "--data.transforms+=voicegraft.datamodules.AddNoise"


def keep_even(dialogue, generator):
    return dialogue if dialogue.id[-1] in "02468" else None


def cut_reply(dialogue, generator, tokens):
    *earlier, reply = dialogue.turns
    return replace(dialogue, turns=(*earlier, replace(reply, tokens=reply.tokens[:tokens])))


def silence_in_place(dialogue, generator):
    for turn in dialogue.turns:
        if turn.clip:
            turn.clip.audio.samples.zero_()
    return dialogue


def silence(dialogue, generator):
    turns = [replace(turn, clip=turn.clip and Clip.from_audio(tone(pitch=0))) for turn in dialogue.turns]
    return replace(dialogue, turns=tuple(turns))


def broken(dialogue, generator):
    return dialogue.turns[7] if dialogue.id == "train7" else dialogue


def heard(dialogue):
    return dialogue.turns[0].clip.audio.samples


def test_noise_has_the_ratio_that_was_asked_for():
    clean = Dialogue("a", (Turn("user", clip=Clip.from_audio(tone(2))), Turn("assistant", "Yes.")))
    noise = heard(transformed(clean, [AddNoise(15, 15)], 0)) - heard(clean)
    assert 10 * torch.log10(heard(clean).square().sum() / noise.square().sum()) == pytest.approx(15, abs=0.2)
    changed = [transformed(clean, [AddNoise(probability=0.25)], n).turns[0].clip.is_transformed for n in range(200)]
    assert sum(changed) == pytest.approx(50, abs=18)


def test_every_generator_follows_the_sample_and_the_pass_and_nothing_else():
    draws = []

    def draw(dialogue, generator):
        own = float(torch.rand((), generator=generator))
        draws.append((own, float(torch.rand(())), random.random(), np.random.rand()))
        return dialogue

    one, other = dialogues(2)
    before = torch.get_rng_state()
    for dialogue, pass_number in ((one, 0), (other, 0), (one, 1)):
        transformed(dialogue, [draw, draw], pass_number)
    assert torch.equal(torch.get_rng_state(), before)
    assert len({number for each in draws for number in each}) == 24
    transformed(one, [draw, draw], 0)
    assert draws[6:] == draws[:2]


def test_weights_are_shares_of_what_the_transforms_leave(tmp_path):
    def thin_out(dialogue, generator):
        if dialogue.id.startswith("a"):
            return keep_even(dialogue, generator)
        return cut_reply(dialogue, generator, tokens=5)

    sources = {name: Source(corpus(tmp_path / name, 200)) for name in "ab"}
    data = planned(sources, transforms=[thin_out], max_dropped=0.6)
    seconds = Counter()
    for step in lane_steps(data, range(150)):
        for example in examples(step):
            assert example.id[-1] in "02468" or example.encoding.term_counts == (5,)
            seconds[example.ref.source] += example.seconds
    assert seconds["a"] / seconds.total() == pytest.approx(0.5, abs=0.03)


def test_validation_is_not_transformed(tmp_path, shards):
    seen = set()

    def note(dialogue, generator):
        seen.add(dialogue.id.rstrip("0123456789"))
        return dialogue

    parts = Parts("drvoice", shards)
    trainer = parts.trainer(tmp_path, val_check_interval=2)
    trainer.fit(parts.module(), datamodule=parts.data(transforms=[note]))
    assert "val/loss" in trainer.callback_metrics
    assert seen == {"train"}


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.values.append(float(outputs["loss"]))


@pytest.mark.parametrize(("method", "option"), [("prime", "tap_cache"), ("drvoice", "encoder_cache")])
@pytest.mark.parametrize("transform", [AddNoise(0, 0), silence_in_place])
@pytest.mark.usually(
    "silence_in_place-drvoice-encoder_cache", "transform0-drvoice-encoder_cache", "transform0-prime-tap_cache"
)
def test_no_cache_serves_or_keeps_states_across_a_transform(tmp_path, shards, method, option, transform):
    def losses(cache, transforms):
        hearing = {"backbone": WhisperBackbone("openai/whisper-tiny"), "tap_layer": 2} if method == "prime" else {}
        parts = Parts(method, shards, **hearing, **{option: CacheSettings(1, str(tmp_path / cache))})
        rows = {"turns_per_dialogue": 1, "row_audio_steps": 50} if method == "prime" else {}
        recorded = Losses()
        data = parts.data(transforms=transforms, val=None, max_dropped=1, **rows)
        parts.trainer(tmp_path, [recorded], max_steps=2, enable_checkpointing=False).fit(
            parts.module(), datamodule=data
        )
        return recorded.values

    clean = losses("warm", [])
    entries = set(tmp_path.glob("warm/*/*"))
    assert entries
    assert losses("warm", [transform]) == losses("cold", [transform]) != clean
    assert set(tmp_path.glob("warm/*/*")) == entries


def test_a_change_in_place_equals_a_new_clip():
    in_place, anew = (
        transformed(list(dialogues(2, varied=True))[1], [transform], 0) for transform in (silence_in_place, silence)
    )
    assert in_place.turns[0].clip == anew.turns[0].clip


def test_a_killed_run_with_noise_ends_as_an_unbroken_one(tmp_path, shards):
    options = [*Parts("drvoice", shards).options(), NOISE, "--data.transforms.highest_snr=10", "--checkpoint_every=2"]
    clean, unbroken, killed = (Run(tmp_path / name, []) for name in ("clean", "unbroken", "killed"))
    clean.fit(*Parts("drvoice", shards).options())
    unbroken.fit(*options)
    assert not killed.attempt(*options, mishap="SIGKILL 3 0").ok
    killed.fit(*options, "--data.num_workers=2")
    assert_same_state(killed.checkpoint(), unbroken.checkpoint())
    assert clean.series("loss") != unbroken.series("loss")


def test_transforms_may_change_when_a_run_continues(tmp_path, shards):
    options = [*Parts("drvoice", shards).options(), "--data.max_dropped=0.9"]
    run = Run(tmp_path / "run", [])
    run.fit(*options, "--trainer.max_steps=2")
    log = run.fit(*options, "--data.transforms+=tests.test_transforms.keep_even").log
    assert "data.transforms (was []" in log
    assert {name[-1] for step in range(2, 6) for row in run.ids()[step].values() for name in row} <= set("02468")
    assert "no step left" in refusal(*run.arguments(*options, NOISE))


def test_a_failing_transform_is_named_with_its_sample(shards):
    options = [*Parts("drvoice", shards).options(), "--data.transforms+=tests.test_transforms.broken"]
    message = refusal("plan", *options)
    assert all(part in message for part in ("test_transforms.broken", "'train7'", "IndexError", "test_transforms.py:"))
    with pytest.raises(VoicegraftError, match="gave a bool"):
        transformed(next(dialogues(1)), [lambda dialogue, generator: True], 0)


def test_check_counts_what_a_filter_leaves_out(shards):
    options = ["--config=tiny-drvoice", "--data.transforms+=tests.test_transforms.keep_even"]
    dropped = result("check", shards / "train", *options)["dropped"]
    assert dropped == {"the transform tests.test_transforms.keep_even filters it out": 30}


def test_a_checkpoint_holds_the_names_of_transforms_and_no_code(tmp_path, shards):
    parts = Parts("drvoice", shards)
    transforms = [AddNoise(), lambda dialogue, generator: dialogue]
    trainer = parts.trainer(tmp_path, max_steps=1)
    trainer.fit(parts.module(), datamodule=parts.data(transforms=transforms))
    names = json.dumps(saved(trainer, tmp_path / "a.ckpt")["datamodule_hyper_parameters"]["transforms"])
    assert "voicegraft.datamodules.AddNoise" in names
    with pytest.raises(VoicegraftError, match="only their names"):
        DialogueDataModule.load_from_checkpoint(tmp_path / "a.ckpt")
    cut = parts.data(transforms=[partial(cut_reply, tokens=5)])
    assert cut.hparams["transforms"] == [{"class_path": "tests.test_transforms.cut_reply", "init_args": {"tokens": 5}}]

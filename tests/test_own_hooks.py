"""What researchers do in hooks and optimizers takes effect, or is refused before it can cost a run."""

import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support import command, refusal
from tests.support.cluster import Run
from tests.support.stock import Parts, saved
from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules import datamodule as datamodule_file
from voicegraft.errors import VoicegraftError
from voicegraft.generation import SavedModel, load_model
from voicegraft.lightning_modules import PrimeSpeech, base
from voicegraft.training.checkpoint_files import checkpoint_steps

HERE = "tests.test_own_hooks"


class ScalesTheLLM(Callback):
    def on_train_start(self, trainer, pl_module):
        pl_module.network.llm.model.norm.weight.data.mul_(2)


class SpoilsAWeight(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.global_step == 2:
            next(pl_module.network.parameters()).data[0] = math.nan


class FreezesThePostDecoder(Callback):
    def on_train_start(self, trainer, pl_module):
        pl_module.network.post_decoder.requires_grad_(False)
        self.before = {name: weight.clone() for name, weight in pl_module.network.state_dict().items()}


class OnPlateau(PrimeSpeech):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


class TwoRates(PrimeSpeech):
    def configure_optimizers(self):
        first, *others = self.parameters()
        return self.following_the_stages(torch.optim.SGD([{"params": [first], "lr": 0.1}, {"params": others}], lr=1))


@pytest.mark.parametrize("hook", base.WORKING_HOOKS)
def test_a_modules_hook_that_leaves_ours_out_is_refused(shards, hook):
    cls = type("Mine", (PrimeSpeech,), {hook: lambda self, *args, **kwargs: None})
    with pytest.raises(VoicegraftError, match=rf"Mine.{hook} must call super\(\).{hook}"):
        Parts("prime", shards).module(cls)


@pytest.mark.parametrize("hook", datamodule_file.WORKING_HOOKS)
def test_a_mixins_hook_that_leaves_the_datamodules_out_is_refused(hook):
    mixin = type("Mixin", (), {hook: lambda self, *args, **kwargs: None})
    with pytest.raises(VoicegraftError, match=f"Mixin.{hook} must call"):
        type("Mine", (mixin, DialogueDataModule), {})("packaged:train")


@pytest.mark.parametrize("layout", [{}, {"strategy": "fsdp", "ranks": 2}, {"strategy": "zero2", "ranks": 2}])
def test_a_frozen_weight_that_was_written_to_is_saved_and_no_other(tmp_path, shards, layout):
    run = Run(tmp_path / "run", [])
    options = [*Parts("drvoice", shards).options(), "--model.frozen=[encoder,llm]", "--cocktail.stage=null"]
    run.fit(*options, f"--trainer.callbacks+={HERE}.ScalesTheLLM", "--trainer.max_steps=1", **layout)
    assert [name for name in SavedModel.read(run.folder).weights if name.startswith("llm.")] == [
        "llm.model.norm.weight"
    ]
    assert load_model(run.folder).network.llm.model.norm.weight.unique().tolist() == [2]


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path, shards):
    options = [*Parts("prime", shards).options(), "--checkpoint_every=1", "--keep_checkpoints=1"]
    message = refusal("fit", *options, f"--run_dir={tmp_path}", f"--trainer.callbacks+={HERE}.SpoilsAWeight")
    assert "is not finite, so nothing was saved" in message
    assert checkpoint_steps(tmp_path) == [1]


def test_a_part_that_a_callback_freezes_stays_still_through_the_stages(tmp_path, shards):
    freezer = FreezesThePostDecoder()
    after = Parts("prime", shards).fit(tmp_path, [freezer]).lightning_module.network.state_dict()
    moved = {name.partition(".")[0] for name, weight in after.items() if not weight.equal(freezer.before[name])}
    assert moved and "post_decoder" not in moved


def test_ddp_on_one_device_takes_a_frozen_part(tmp_path, shards):
    run = Run(tmp_path / "run", [])
    run.fit(*Parts("drvoice", shards).options(), "--stages.learn.frozen=[llm]", strategy="ddp")
    assert run.status()["state"] == "finished"


def test_a_plateau_scheduler_acts_on_each_validation_and_resumes(tmp_path, shards):
    def fit(folder, ckpt_path=None):
        saver = ModelCheckpoint(folder, filename="{step}", save_top_k=-1)
        trainer = Parts("prime", shards).fit(folder, [saver], ckpt_path, OnPlateau, val_check_interval=2)
        return trainer.optimizers[0].param_groups[0]["lr"], saved(trainer, folder / "end.ckpt")["state_dict"]

    rate, weights = fit(tmp_path / "unbroken")
    assert rate == 1e-3 / 4  # the first of three validations sets the best
    torch.testing.assert_close(fit(tmp_path / "b", tmp_path / "unbroken/step=2.ckpt"), (rate, weights), rtol=0, atol=0)
    with pytest.raises(VoicegraftError, match="this run has none"):
        Parts("prime", shards).fit(tmp_path, cls=OnPlateau, limit_val_batches=0)


def test_rates_of_groups_that_the_stages_would_replace_are_refused(tmp_path, shards):
    with pytest.raises(VoicegraftError, match="lr_scale"):
        Parts("prime", shards).fit(tmp_path, cls=TwoRates)


def test_a_trainer_that_has_fitted_does_not_pretend_to_go_on(tmp_path, shards):
    trainer = Parts("prime", shards).fit(tmp_path, max_steps=2)
    trainer.fit_loop.epoch_loop.max_steps = 4
    with pytest.raises(VoicegraftError, match="ckpt_path"):
        trainer.fit(trainer.lightning_module, datamodule=trainer.datamodule)


def test_a_run_folder_is_one_local_folder(tmp_path, shards, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    options = ["fit", *Parts("prime", shards).options(), "--trainer.max_steps=1"]
    for folder in ("s3://bucket/run", ""):
        assert "--run_dir must be a folder" in refusal(*options, f"--run_dir={folder}")
    command(*options, "--run_dir=~/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert checkpoint_steps(tmp_path / "home" / "run") == [1]

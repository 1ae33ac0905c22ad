"""The modules, the DataModule and the callbacks under Lightning's own Trainer, callbacks, loggers and plugins."""

import csv
import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tests.support import command, refusal, result
from tests.support.cluster import assert_same_state, launch, relative_difference
from tests.support.stock import Parts, saved
from voicegraft.callbacks import SpokenSamples
from voicegraft.cli.main import main
from voicegraft.errors import VoicegraftError
from voicegraft.generation import SavedModel, load_model
from voicegraft.lightning_modules import SpeechModule
from voicegraft.run import Run
from voicegraft.training.checkpoint_files import newest_checkpoint, read_checkpoint

METHODS = ["prime", "drvoice"]
SGD = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.9}}
VARIANTS = {
    "prime": ("prime", {}, []),
    "drvoice": ("drvoice", {}, []),
    "sgd": ("prime", {"optimizer": SGD}, [f"--model.optimizer={json.dumps(SGD)}"]),
    "lora": ("drvoice", {"lora": {"rank": 2}}, ["--model.lora.rank=2"]),
    "unfreezing": ("drvoice", {"first_stage": {"frozen": ["llm"]}}, ["--stages.learn.frozen=[llm]"]),
}


def every_step(folder):
    return stock.ModelCheckpoint(folder, filename="{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_stock_trainer_equals_an_unbroken_one_and_voicegraft_fit(tmp_path, shards, variant):
    method, settings, options = VARIANTS[variant]
    parts = Parts(method, shards, **settings)
    unbroken = saved(parts.fit(tmp_path, [every_step(tmp_path)]), tmp_path / "unbroken.ckpt")
    assert unbroken["global_step"] == 6
    for step in (2, 3, 4):
        resumed = parts.fit(tmp_path, ckpt_path=tmp_path / f"step={step}.ckpt", enable_checkpointing=False)
        assert_same_state(saved(resumed, tmp_path / "resumed.ckpt"), unbroken)
    command("fit", *parts.options(), *options, "--run_dir", tmp_path / "run")
    assert_same_state(newest_checkpoint(tmp_path / "run")[1], unbroken)


def test_with_no_callback_the_run_is_one_stage_at_the_default_rate(tmp_path, shards):
    parts = Parts("prime", shards)
    for limit, steps in (({"max_steps": 3}, 3), ({"max_epochs": 1}, 5)):
        trainer = Trainer(**limit, default_root_dir=tmp_path, accelerator="cpu")
        trainer.fit(parts.module(), datamodule=parts.data())
        assert trainer.global_step == pytest.approx(steps, abs=1 if "max_epochs" in limit else 0)
        last_rate = 1e-4 / trainer.global_step
        assert trainer.callback_metrics["schedule/learning_rate"] == pytest.approx(last_rate)
        assert load_model(trainer.checkpoint_callback.best_model_path).card.step == trainer.global_step


@pytest.mark.parametrize("method", METHODS)
def test_a_stock_checkpoint_validates_loads_speaks_and_exports(tmp_path, shards, method):
    parts = Parts(method, shards)
    trainer = parts.fit(tmp_path)
    path, wanted = trainer.checkpoint_callback.best_model_path, float(trainer.callback_metrics["val/loss"])
    loaded = type(trainer.lightning_module).load_from_checkpoint(path)
    torch.testing.assert_close(loaded.state_dict(), trainer.lightning_module.state_dict(), rtol=0, atol=0)
    for module, ckpt_path in ((loaded, None), (parts.module(), path), (trainer.lightning_module, None)):
        validator = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        (losses,) = validator.validate(module, datamodule=parts.data(), ckpt_path=ckpt_path, verbose=False)
        assert losses["val/loss"] == wanted

    command("export", path, "--out", tmp_path / "export")
    assert result("validate", path)["val/loss"] == result("validate", tmp_path / "export")["val/loss"] == wanted
    assert result("validate", path, "--data", shards / "train")["val/loss"] != wanted
    replies = [
        result("speak", model, "--text=hi", "--out", tmp_path / "r.wav") for model in (path, tmp_path / "export")
    ]
    assert replies[0] == replies[1] and replies[0]["audio_seconds"] > 0


STOCK_PARTS = {
    "ModelCheckpoint": lambda folder: {"callbacks": [stock.ModelCheckpoint(folder / "own", monitor="val/loss")]},
    "ModelCheckpoint at a URL": lambda folder: {
        "callbacks": [stock.ModelCheckpoint(f"memory://{folder.name}", every_n_train_steps=2, save_last=True)]
    },
    "EarlyStopping": lambda folder: {"callbacks": [stock.EarlyStopping("val/loss", patience=1)]},
    "LearningRateMonitor": lambda folder: {"callbacks": [stock.LearningRateMonitor("step")]},
    "EMAWeightAveraging": lambda folder: {"callbacks": [stock.EMAWeightAveraging(decay=0.5)]},
    "RichProgressBar": lambda folder: {"callbacks": [stock.RichProgressBar()]},
    "CSVLogger": lambda folder: {"logger": CSVLogger(folder / "csv")},
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", STOCK_PARTS)
def test_stock_parts_go_through_fit_resume_and_export(tmp_path, shards, method, name, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parts = Parts(method, shards)

    def fit(folder, **options):
        run, own = Run(str(folder)), STOCK_PARTS[name](folder)
        own["callbacks"] = [*parts.callbacks(), *own.get("callbacks", ())]
        trainer = run.trainer(accelerator="cpu", precision=32, val_check_interval=2, **own, **options)
        assert run.fit(trainer, parts.module(), parts.data()).step == options.get("max_steps", 6)
        return trainer

    whole, halves = tmp_path / f"{method}-whole", tmp_path / f"{method}-halves"
    unbroken = fit(whole, log_every_n_steps=1)
    fit(halves, max_steps=3)
    fit(halves, max_steps=4)
    trainer = fit(halves, log_every_n_steps=1)
    assert_same_state(newest_checkpoint(halves)[1], newest_checkpoint(whole)[1])
    command("export", halves, "--out", "export")
    exported = load_model("export")
    assert exported.conversation().reply("hi").speech_tokens.numel()
    final = {key.removeprefix("network."): value for key, value in unbroken.lightning_module.state_dict().items()}
    torch.testing.assert_close(SavedModel.read("export").weights, final, rtol=0, atol=0)

    if name.startswith("ModelCheckpoint"):
        path = trainer.checkpoint_callbacks[0].best_model_path
        assert path.startswith("memory://") == ("URL" in name) and not Path("memory:").exists()
        assert load_model(path).card.step == read_checkpoint(path)["global_step"] > 0
    elif name == "EMAWeightAveraging":
        assert relative_difference(*map(newest_checkpoint(halves)[1].get, ("state_dict", "current_model_state"))) > 0
    elif name == "LearningRateMonitor":
        assert any(key.startswith("lr-AdamW/") for key in trainer.callback_metrics)
    elif name == "RichProgressBar":
        assert "12/12" in capsys.readouterr().out
    elif name == "CSVLogger":
        assert set(csv_steps(trainer.loggers[1], "val/loss")) == {6}


def test_a_stock_trainer_resumes_from_a_url(tmp_path, shards):
    parts = Parts("prime", shards)
    unbroken = parts.fit(tmp_path, [every_step("memory://stock")])
    resumed = parts.fit(tmp_path, ckpt_path="memory://stock/step=4.ckpt")
    assert_same_state(saved(resumed, tmp_path / "a.ckpt"), saved(unbroken, tmp_path / "b.ckpt"))


def csv_steps(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def test_all_loggers_get_the_same_metrics_at_the_same_steps_with_hyperparameters_and_audio(tmp_path, shards):
    import wandb

    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off", silent=True)
    weights_and_biases = WandbLogger(save_dir=tmp_path, offline=True, settings=settings)
    sent = []
    log = weights_and_biases.experiment.log
    weights_and_biases.experiment.log = lambda row, **options: sent.append(row) or log(row, **options)
    table, board = CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")
    try:
        loggers = [table, board, weights_and_biases]
        samples = SpokenSamples(count=1, max_seconds=0.2)
        Parts("prime", shards).fit(tmp_path, [samples], logger=loggers, val_check_interval=4, log_every_n_steps=2)
        assert weights_and_biases.experiment.config["model"]["init_args"]["mtp_hidden"] == 32
    finally:
        wandb.finish()
        wandb.teardown()
    events = EventAccumulator(board.log_dir).Reload()
    for name, steps in {"train/loss": [2, 4, 6], "train_loss/slot_4": [4, 6], "val/loss": [4, 6]}.items():
        in_board = {event.step: event.value for event in events.Scalars(name)}
        in_wandb = {row["trainer/global_step"]: row[name] for row in sent if name in row}
        assert list(in_board) == steps and csv_steps(table, name) == pytest.approx(in_board) == in_wandb
    assert [event.step for event in events.Audio("sample_1/reply")] == [4, 6]
    assert [row["trainer/global_step"] for row in sent if "sample_1/reply" in row] == [4, 6]
    assert "rows_per_step: 2" in Path(table.log_dir, "hparams.yaml").read_text()
    assert not (tmp_path / "samples").exists()


def test_fit_fills_tensorboards_hparams_tab_and_shows_the_time_left(tmp_path, shards, capsys):
    command("fit", *Parts("prime", shards).options(), "--run_dir", tmp_path)
    assert "step 6/6  mtp" in (log := capsys.readouterr().err) and "0:00:00 left" in log
    (content,) = (
        content
        for tag, content in EventAccumulator(str(tmp_path / "tensorboard"))
        .Reload()
        .PluginTagToContent("hparams")
        .items()
        if tag.endswith("session_start_info")
    )
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert (hparams["model.mtp_hidden"].number_value, hparams["stages.mtp.lr"].number_value) == (32, 3e-3)


def test_any_metric_can_be_monitored_at_its_own_step(tmp_path, shards):
    best = stock.ModelCheckpoint(tmp_path, monitor="train_accuracy/slot_1", mode="max", every_n_train_steps=1)
    logger = CSVLogger(tmp_path)
    Parts("prime", shards).fit(tmp_path, [best], logger=logger)
    accuracies = csv_steps(logger, "train_accuracy/slot_1")
    assert read_checkpoint(best.best_model_path)["global_step"] == max(accuracies, key=accuracies.get)


def test_the_validation_loss_does_not_jump_when_slots_are_added(tmp_path, shards):
    logger = CSVLogger(tmp_path)
    Parts("prime", shards).fit(tmp_path, logger=logger, val_check_interval=1)
    training, validation = csv_steps(logger, "train/loss"), csv_steps(logger, "val/loss")
    assert training[4] > 2 * training[3] and validation[4] == pytest.approx(validation[3], rel=0.05)


def test_early_stopping_stops_a_run_that_learns_nothing_within_a_stage(tmp_path, shards):
    stopper = stock.EarlyStopping("val/loss", patience=1, min_delta=10)
    assert Parts("prime", shards).fit(tmp_path, [stopper], val_check_interval=1).global_step == 2
    stopper = stock.EarlyStopping("val/loss", patience=3, min_delta=10)
    assert Parts("prime", shards).fit(tmp_path, [stopper], val_check_interval=1).global_step == 6


class CountingIO(TorchCheckpointIO):
    calls = ()

    def save_checkpoint(self, *arguments, **options):
        CountingIO.calls += ("save",)
        super().save_checkpoint(*arguments, **options)

    def load_checkpoint(self, *arguments, **options):
        CountingIO.calls += ("load",)
        return super().load_checkpoint(*arguments, **options)


def test_a_checkpoint_plugin_saves_and_loads(tmp_path, shards):
    options = [*Parts("prime", shards).options(), "--run_dir", tmp_path, f"--trainer.plugins={__name__}.CountingIO"]
    command("fit", *options, "--trainer.max_steps=1")
    command("fit", *options, "--trainer.max_steps=2")
    assert CountingIO.calls == ("save", "load", "save")


class Seen(Callback):
    def __init__(self):
        self.ids, self.validation_batches = [], 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.ids.append(batch.sample_ids)

    def on_validation_batch_end(self, *arguments):
        self.validation_batches += 1


def test_debugging_options_count_optimizer_steps(tmp_path, shards):
    parts = Parts("prime", shards)
    seen = Seen()
    assert parts.fit(tmp_path, [seen], fast_dev_run=2).global_step == 2 and len(seen.ids) == 4
    seen = Seen()
    parts.fit(tmp_path, [seen], overfit_batches=1, max_steps=3)
    assert seen.ids == 3 * seen.ids[:2] and seen.ids[0] != seen.ids[1]
    seen = Seen()
    parts.fit(tmp_path, [seen], limit_val_batches=1, val_check_interval=0.5, num_sanity_val_steps=0)
    assert seen.validation_batches == 2


def test_a_trial_of_fit_leaves_nothing_and_the_profiler_reports(tmp_path, shards, caplog):
    options = [*Parts("prime", shards).options(), "--run_dir", tmp_path / "run"]
    command("fit", *options, "--trainer.fast_dev_run=true", "--samples.count=1")
    assert not (tmp_path / "run").exists()
    command("fit", *options, "--trainer.profiler=simple", "--trainer.max_steps=1")
    assert "run_training_batch" in caplog.text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"callbacks": [stock.GradientAccumulationScheduler({0: 3})]}, "data.rows_per_step"),
        ({"callbacks": [stock.StochasticWeightAveraging(1e-3)]}, "EMAWeightAveraging"),
        ({"accumulate_grad_batches": 3}, "trainer.accumulate_grad_batches"),
        ({"max_epochs": 7}, "trainer.max_epochs"),
        ({"min_steps": 2}, "trainer.min_steps"),
        ({"limit_train_batches": 1}, "trainer.limit_train_batches"),
        ({"limit_val_batches": 0.5}, "trainer.limit_val_batches"),
        ({"val_check_interval": "00:00:01:00"}, "trainer.val_check_interval"),
        ({"precision": "64-true"}, "trainer.precision"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, shards, options, named):
    parts, seen = Parts("prime", shards), Seen()
    with pytest.raises(VoicegraftError, match=named):
        parts.fit(tmp_path, **options | {"callbacks": [seen, *options.get("callbacks", ())]})
    assert not seen.ids


def test_help_lists_no_option_that_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    listed = capsys.readouterr().out
    assert "--trainer.fast_dev_run" in listed and "--trainer.profiler" in listed
    assert "--trainer.accumulate_grad_batches" not in listed and "--trainer.max_epochs" not in listed
    assert "a stage's passes" in refusal("fit", "--config=tiny-prime", "--trainer.max_epochs", "3")


def test_a_stock_trainer_refuses_a_changed_stream_and_a_damaged_checkpoint(tmp_path, shards):
    parts = Parts("prime", shards)
    parts.fit(tmp_path, [every_step(tmp_path)], max_steps=1)
    path = tmp_path / "step=1.ckpt"
    with pytest.raises(VoicegraftError, match=r"data\.rows_per_step \(was 2, now 4\)"):
        parts.trainer(tmp_path).fit(parts.module(), datamodule=parts.data(rows_per_step=4), ckpt_path=path)
    data = bytearray(path.read_bytes())
    weight = read_checkpoint(path)["state_dict"]["network.text_ended"].numpy().tobytes()
    data[data.index(weight)] ^= 1
    path.write_bytes(data)
    with pytest.raises(VoicegraftError, match="not a whole checkpoint"):
        parts.fit(tmp_path, ckpt_path=path)


class SaveWithinAStep(Callback):
    def on_after_backward(self, trainer, pl_module):
        if trainer.global_step == 3:  # the first of the second stage, whose merge is done by now
            trainer.save_checkpoint(Path(trainer.default_root_dir, "within.ckpt"))


def test_a_checkpoint_from_within_a_step_resumes_exactly(tmp_path, shards):
    parts = Parts("drvoice", shards)
    unbroken = parts.fit(tmp_path, [SaveWithinAStep()])
    resumed = parts.fit(tmp_path, ckpt_path=tmp_path / "within.ckpt")
    assert_same_state(saved(resumed, tmp_path / "a.ckpt"), saved(unbroken, tmp_path / "b.ckpt"))


def test_a_script_under_the_stock_ddp_strategy_resumes_on_two_ranks_and_on_one(tmp_path, shards):
    script = f"""
        from lightning.pytorch.callbacks import ModelCheckpoint
        from tests.support.stock import Parts

        parts, folder = Parts("drvoice", {str(shards)!r}), {str(tmp_path)!r}
        for name, start in (("whole", None), ("resumed", folder + "/whole-step=2.ckpt")):
            every_step = ModelCheckpoint(folder, filename=name + "-{{step}}", every_n_train_steps=1, save_top_k=-1)
            trainer = parts.fit(folder, [every_step], start, strategy="ddp", devices=2, val_check_interval=2)
        (losses,) = trainer.validate(trainer.lightning_module, datamodule=parts.data(), verbose=False)
        assert losses["val/loss"] > 0
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    launch([sys.executable, tmp_path / "script.py"])
    whole = read_checkpoint(tmp_path / "whole-step=6.ckpt")
    assert_same_state(read_checkpoint(tmp_path / "resumed-step=6.ckpt"), whole)
    alone = Parts("drvoice", shards).fit(tmp_path, ckpt_path=tmp_path / "whole-step=2.ckpt")
    assert relative_difference(alone.lightning_module.state_dict(), whole["state_dict"]) < 1e-4
    assert SpeechModule.load_from_checkpoint(tmp_path / "whole-step=6.ckpt").method == "drvoice"

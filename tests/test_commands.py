"""The command line, from `fit` to `export`."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jiwer
import pytest
import soundfile
import torch

from tests.support import command, corpus, refusal, result, tone
from tests.support.cluster import Run
from voicegraft import configs
from voicegraft.backbones import Backbone, TinyBackbone, WhisperBackbone
from voicegraft.cli.main import main
from voicegraft.cli.recipe_parser import parse_job
from voicegraft.training.checkpoint_files import checkpoint_path

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small_data):
    run = Run(tmp_path_factory.mktemp("trained") / "run", ["tiny-prime", small_data["tiny-prime"]])
    job = parse_job("fit", run.arguments("--samples.count=1", "--stages.mtp.steps=6")[1:])
    job.run.fit(job.run.trainer(callbacks=job.callbacks, **job.trainer_options), job.module, job.data)
    return run, job


def test_the_backbone_is_untouched_and_not_saved(trained):
    run, job = trained
    torch.testing.assert_close(
        job.module.backbone.model.state_dict(), TinyBackbone().model.state_dict(), rtol=0, atol=0
    )
    checkpoint = torch.load(checkpoint_path(run.folder, 16), weights_only=True)
    assert checkpoint["state_dict"].keys() == {f"network.{name}" for name in job.module.network.state_dict()}
    saved = {weight.numpy().tobytes() for weight in checkpoint["state_dict"].values()}
    assert not any(weight.numpy().tobytes() in saved for weight in job.module.backbone.model.parameters())


def test_tensorboard_has_it_all(trained):
    events = trained[0].events()
    scalars = {"train/loss", "val/loss", "train/gradient_norm", "schedule/learning_rate", "schedule/stage", "mix/long"}
    scalars |= {
        f"train_{kind}/{part}" for kind in ("loss", "accuracy") for part in ("slot_1", "slot_4", "source_short")
    }
    scalars |= {f"throughput/{name}" for name in ("tokens_per_second", "packing_fill", "data_wait_share")}
    assert scalars <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("schedule/stage")] == [1] * 10 + [2] * 6
    assert [event.step for event in events.Scalars("val/loss")] == [10, 16]
    assert [event.step for event in events.Audio("sample_1/reference")] == [10, 16]
    assert events.Tags()["images"] == ["cka/curve"] and "sample_1/text/text_summary" in events.Tags()["tensors"]


def test_a_finished_run_stays_as_it_is_and_its_saved_recipe_repeats_it(trained, tmp_path):
    run, _ = trained
    recipe = run.folder / "recipe.yaml"
    before = checkpoint_path(run.folder, 16).stat().st_mtime_ns
    assert "Spoken reply" in command("fit", "--config", recipe)
    assert checkpoint_path(run.folder, 16).stat().st_mtime_ns == before
    again = Run(tmp_path / "again", [recipe])
    command("fit", "--config", recipe, "--run_dir", again.folder, "--trainer.max_steps=3")
    assert again.series("loss") == {step: run.series("loss")[step] for step in range(3)}


def test_an_export_speaks_as_its_run_does_without_lightning(trained, tmp_path):
    run, _ = trained
    command("export", run.folder, "--out", tmp_path / "export")
    options = ["--text=red fox", "--k=2", "--seed=3"]
    wanted = result("speak", run.folder, *options, "--out", tmp_path / "run.wav")
    assert soundfile.info(tmp_path / "run.wav").duration == wanted["audio_seconds"] > 0
    short = result("speak", run.folder, *options, "--max_reply_tokens=1", "--out", tmp_path / "short.wav")
    assert short["stop_reason"] == "text_length" and len(short["text"]) <= 1 < len(wanted["text"])

    program = "import sys; sys.modules['lightning'] = None; from voicegraft.cli.main import main; main()"
    arguments = ["speak", tmp_path / "export", *options, "--out", tmp_path / "export.wav", "--json"]
    spoken = subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True, check=True)
    assert json.loads(spoken.stdout)["text"] == wanted["text"]
    assert (tmp_path / "export.wav").read_bytes() == (tmp_path / "run.wav").read_bytes()


def test_a_users_stateful_callback_loads_from_the_working_folder_and_survives_a_resume(
    tmp_path, small_data, monkeypatch
):
    shutil.copy(ROOT / "examples" / "callbacks" / "my_callbacks.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = Run(tmp_path / "run", ["tiny-prime", small_data["tiny-prime"]])
    for stop, ranks in ((10, 1), (11, 2), (13, 1)):
        run.fit("--trainer.callbacks+=my_callbacks.SampleCounter", f"--trainer.max_steps={stop}", ranks=ranks)
    counts = [sum(map(len, run.ids()[step].values())) for step in range(13)]
    assert run.checkpoint()["callbacks"]["SampleCounter"]["counts"] == {
        "next_token": sum(counts[:10]),
        "mtp": sum(counts[10:]),
    }
    assert [event.step for event in run.events().Scalars("counter/samples")] == list(range(1, 14))


def test_the_example_callback_can_be_added_in_the_middle_of_a_stage(tmp_path, small_data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "callbacks")
    run = Run(tmp_path / "run", ["tiny-prime", small_data["tiny-prime"]])
    command(*run.arguments("--trainer.max_steps=1"))
    command(*run.arguments("--trainer.max_steps=2", "--trainer.callbacks+=my_callbacks.SampleCounter"))
    counted = run.checkpoint()["callbacks"]["SampleCounter"]["counts"]
    assert counted == {"next_token": sum(map(len, run.ids()[1].values()))}


@pytest.mark.parametrize(("gigabytes", "all_kept"), [(1, True), (4e-6, False)])
def test_the_tap_cache_runs_the_backbone_once_within_its_cap(tmp_path, monkeypatch, gigabytes, all_kept):
    options = [f"--data.train={corpus(tmp_path / 'd', 6)}", "--data.val=null", "--data.turns_per_dialogue=1"]
    options += ["--trainer.max_steps=2", "--model.tap_layer=2"]
    cache = [f"--model.tap_cache.max_gigabytes={gigabytes}", f"--model.tap_cache.folder={tmp_path / 'cache'}"]
    plain, cached, other_layer = (Run(tmp_path / name, ["tiny-prime"]) for name in ("plain", "cached", "other"))
    command(*plain.arguments(*options))
    reply_states, calls = Backbone.reply_states, []
    monkeypatch.setattr(Backbone, "reply_states", lambda *arguments: calls.append(1) or reply_states(*arguments))
    command(*cached.arguments(*options, *cache))
    assert cached.series("loss") == pytest.approx(plain.series("loss"), rel=1e-5)
    assert (len(calls) == 6) == all_kept
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.*")) <= gigabytes * 1e9
    calls.clear()
    command(*other_layer.arguments(*options, *cache, "--model.tap_layer=3"))
    assert len(calls) >= 6


def test_the_demo_runs_on_real_models_and_is_scored(tmp_path):
    short = ["--stages.next_token.steps=1", "--stages.mtp.steps=1", "--data.row_audio_steps=200", "--data.val=null"]
    short += ["--data.row_positions=32", "--cka.turns=4", "--samples.count=1", "--samples.max_seconds=0.5"]
    output = command("fit", "--config=demo", "--run_dir", tmp_path, *short)
    assert str(tmp_path / "samples" / "reply.wav") in output and str(tmp_path / "tensorboard") in output
    scores = result("evaluate", tmp_path, "--k=4", "--limit=2")
    assert (scores["samples"], scores["text_preserved"], scores["unfinished"]) == (2, 1, 1)
    assert scores["speech_wer"] > 0.9 and scores["codec_floor_wer"] < 0.2

    samples = json.loads(Path(scores["details"]).read_text())["samples"]
    normalise = WhisperBackbone().processor.tokenizer.normalize
    said, heard = ([normalise(sample[key]) for sample in samples] for key in ("text", "heard"))
    assert scores["speech_wer"] == pytest.approx(jiwer.wer(said, heard))
    assert "no audio" in refusal("speak", tmp_path, "--text=hello", "--out", tmp_path / "r.wav")
    assert "not interchangeable" in refusal("evaluate", tmp_path, "--data", corpus(tmp_path / "tones", 1))


OVERLAYS = {
    "ddp": "demo",
    "zero2": "demo",
    "fsdp": "demo",
    "srh-pretraining": "drvoice-7b",
    "srh-tts": "demo-drvoice",
    "memorise": "demo",
}


@pytest.mark.parametrize("name", configs.built_in())
def test_every_recipe_is_listed_and_parses(name, tmp_path):
    assert name in command("recipes")
    (tmp_path / "copy.yaml").write_text(command("recipes", name))
    base = [f"--config={OVERLAYS[name]}"] if name in OVERLAYS else []
    job = parse_job("fit", [*base, f"--config={tmp_path / 'copy.yaml'}"])
    assert job.stages
    for stage in job.stages.values():
        stage.validate(name)


def test_overlays_merge_and_interpolations_follow_the_command_line(tmp_path):
    overlay = "stages:\n  mtp: {steps: '${checkpoint_every}'}\ntrainer:\n  callbacks+: [tests.support.probes.Mishap]\n"
    (tmp_path / "overlay.yaml").write_bytes(overlay.replace("\n", "\r\n").encode("utf-8-sig"))
    job = parse_job("fit", ["--config", str(tmp_path / "overlay.yaml"), "--checkpoint_every=77"], default_recipe="demo")
    assert parse_job("fit", ["--config=memorise"], default_recipe="demo").stages["next_token"].steps == 20
    assert [(name, stage.steps) for name, stage in job.stages.items()] == [("next_token", 150), ("mtp", 77)]
    assert job.stages["mtp"].block_sizes[4] == 0.9 and type(job.callbacks[-1]).__name__ == "Mishap"


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--model.mtp_hiden=3", "mtp_hiden"),
        ("--stages.mtp.stepz=3", "stepz"),
        ("--stages.mtp.weights.libri=0.1", "'libri'"),
        ("--stages.mtp.block_sizes={8: 1}", "max_block_size"),
        ("--data.rows_per_step=0", "data.rows_per_step"),
        ("--data.train=no/such/folder", "no/such/folder"),
        ("--model.tap_layer=9", "model.tap_layer"),
        ("--model.codec=tests.support.ToneCodec", "not interchangeable"),
        ("--trainer.accumulate_grad_batches=2", "data.rows_per_step"),
        ("--trainer.precision=16-mixed", "trainer.precision"),
        ("--trainer.devices=5", "5 ranks are more than the 4 rows"),
        ("--trainer.callbacks+=nowhere.Callback", "nowhere"),
        ("--trainer.callbacks+=tests.support.probes.Hoarder", "PosixPath"),
        ("--config=missing.yaml", "missing.yaml"),
        ("--init_from=no/such/run", "no/such/run"),
    ],
)
def test_a_mistake_in_fit_is_named(tmp_path, option, named):
    assert named in refusal(*Run(tmp_path, ["tiny-prime"]).arguments("--data.retries=0", option))


def test_help_and_an_overlay_on_its_own(capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["fit", "--help"])
    assert not exit_.value.code and "--data.rows_per_step" in capsys.readouterr().out
    assert "before any overlay" in refusal("fit", "--config=memorise")


def test_mistakes_in_other_commands_are_named(trained, tmp_path):
    run, out = trained[0].folder, ["--out", tmp_path / "reply.wav"]
    tone().save_wav(tmp_path / "reply.wav")
    (tmp_path / "notes.wav").write_text("not audio")
    assert "--k 3" in refusal("speak", run, "--text=hi", "--k=3", *out)
    assert "notes.wav is not readable" in refusal("speak", run, "--audio", tmp_path / "notes.wav", *out)
    assert "would overwrite" in refusal("speak", run, "--audio", tmp_path / "reply.wav", *out)
    assert "neither an export nor a run" in refusal("speak", tmp_path, "--text=hi", *out)
    assert "Give --data" in refusal("evaluate", run)


def test_a_wheel_built_from_the_sdist_installs_one_name_with_recipes_and_corpus(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], capture_output=True, check=True)
    names = set(zipfile.ZipFile(next((source / "dist").glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"voicegraft"}
    walk = os.walk(ROOT / "voicegraft", followlinks=True)
    files = {Path(folder, name).relative_to(ROOT).as_posix() for folder, _, found in walk for name in found}
    assert {name for name in files if "__pycache__" not in name} <= names


def test_help_imports_no_torch():
    script = """if True:
        import contextlib, sys
        from voicegraft.cli.main import COMMANDS, main
        for name in COMMANDS.keys() - {"fit"}:
            with contextlib.suppress(SystemExit):
                main([name, "--help"])
        print("torch" in sys.modules)
    """
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("usage: voicegraft") > 10 and printed.endswith("False\n")

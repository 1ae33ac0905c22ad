"""Under default settings `fit` destroys no file, obeys no data, and reports no wrong result."""

import json
import shutil
import struct
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml

from tests.support import ToneCodec, command, exchange, refusal, result, speech, tiny_judge
from tests.support.cluster import Run, assert_same_state
from tests.support.stock import Parts
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.errors import VoicegraftError, require_format
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.checkpoint_files import checkpoint_path, checkpoint_steps, newest_checkpoint

PROBES = "tests.support.probes"
V1 = Path(__file__).parent / "formats" / "v1"


@pytest.fixture
def options(shards):
    """Of a run of two stages of three steps."""
    return [*Parts("prime", shards).options(), "--model.tap_layer=2"]


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("finished") / "run"
    command(
        "fit", *Parts("prime", shards).options(), "--model.tap_layer=2", "--checkpoint_every=2", "--run_dir", folder
    )
    return folder


@pytest.fixture
def finished(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "finished", symlinks=True)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_a_recipe_in_the_run_folder_stays_the_users_own(tmp_path, options):
    own = tmp_path / "recipe.yaml"
    own.write_text(text := f"# My notes\n{command('recipes', 'tiny-prime')}")
    for steps in (1, 2):
        command("fit", "--config", own, *options[1:], "--run_dir", tmp_path, f"--trainer.max_steps={steps}")
    assert own.read_text() == text
    assert yaml.safe_load((tmp_path / "recipe.resolved.yaml").read_text())["trainer"]["max_steps"] == 2


def test_a_written_recipe_that_the_user_edited_is_theirs(finished, options):
    recipe = finished / "recipe.yaml"
    recipe.write_text(text := f"{recipe.read_text()}# Try a longer second stage.\n")
    command("fit", "--config", recipe, "--run_dir", finished, "--stages.mtp.steps=4")
    assert recipe.read_text() == text and checkpoint_steps(finished)[0] == 7


@pytest.mark.parametrize("name", ["checkpoints/best.ckpt", "status.json", "versions.json", "lock", "samples/reply.wav"])
def test_a_users_file_with_one_of_our_names_is_refused(tmp_path, options, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    assert name in refusal("fit", *options, "--run_dir", tmp_path, "--samples.count=1", "--trainer.max_steps=1")
    assert (tmp_path / name).read_text() == '{"mine": true}'


def test_a_users_partial_file_among_the_checkpoints_stays(tmp_path, options):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "download.partial").touch()
    command("fit", *options, "--run_dir", tmp_path, "--trainer.max_steps=1")
    assert (tmp_path / "checkpoints" / "download.partial").exists()


def test_a_run_that_was_copied_without_its_link_continues(finished_once, tmp_path, options):
    copy = shutil.copytree(finished_once, tmp_path / "copy")
    assert result("fit", *options, "--run_dir", copy, "--stages.mtp.steps=4")["step"] == 7


def test_an_export_never_hides_a_runs_weights(finished, tmp_path, options):
    command("export", checkpoint_path(finished, 3), "--out", export := tmp_path / "export")
    assert "holds an export" in refusal("fit", *options, "--init_from", export, "--run_dir", export)
    shutil.copytree(export, finished, dirs_exist_ok=True)
    assert result("export", finished, "--out", tmp_path / "again")["step"] == 6


def test_the_last_checkpoint_of_each_stage_is_kept(tmp_path, options):
    command("fit", *options, "--run_dir", tmp_path, "--checkpoint_every=2", "--keep_checkpoints=1", "--data.val=null")
    assert checkpoint_steps(tmp_path) == [6, 3]


@pytest.mark.parametrize("option", ["--data.train", "--data.val", "--data.test"])
def test_a_data_servers_page_is_never_read_as_a_setting(tmp_path, shards, options, option):
    served = shutil.copytree(shards / "train", tmp_path / "served" / "shards")
    (served / "index.html").write_text(f"pipe:touch {tmp_path / 'ran'}; cat {served / 'shard-000000.tar'}")
    handler = partial(SimpleHTTPRequestHandler, directory=served.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/shards"
        try:
            command("fit", *options, option, url, "--run_dir", tmp_path / "run", "--trainer.max_steps=1")
        finally:
            server.shutdown()
    recipe = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())
    assert recipe["data"][option.removeprefix("--data.")] == url and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--data.train", "packaged:train"),
        ("--trainer", "{max_steps: 1}"),
        ("--samples", "{count: 0}"),
        ("--model.post_decoder", "{layers: 1, width: 32, head_width: 16}"),
        ("--model.backbone", "{class_path: voicegraft.backbones.TinyBackbone}"),
        ("--trainer.callbacks", f"[{PROBES}.Mishap]"),
        ("--stages", "{only: {steps: 1}}"),
    ],
)
def test_no_option_but_config_takes_its_value_from_a_file(tmp_path, options, option, text):
    (tmp_path / "value.yaml").write_text(text)
    assert refusal("plan", *options, "--data.retries=0", "--data.val=null", option, tmp_path / "value.yaml")


def test_a_command_and_a_folder_are_used_as_typed(tmp_path, shards, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDS", str(shards))
    pipe = "pipe:cat ${SHARDS}/train/shard-{000000..000002}.tar # a: b"
    outcome = result("fit", *options, "--data.train", pipe, "--run_dir", "r/selfhelp", "--trainer.max_steps=1")
    assert (outcome["step"], outcome["run"]) == (1, "r/selfhelp")


def test_a_catalogue_cannot_name_a_program_for_the_codec_to_run():
    arguments = {"version": 2, "repository": "/a", "model_dir": "/b", "voice": "/c.wav", "python": "/bin/false"}
    spec = {"class_path": "voicegraft.speech_codecs.CosyVoiceCodec", "init_args": arguments}
    codec = CodecIdentity("cosyvoice2", "speech_tokenizer_v2_25hz", 1, 6561, 25, spec).load()
    assert "not set up" in (codec.decoder_problem or "")


@pytest.mark.parametrize("added", ["{steps: 1}", "{steps: 1, block_sizes: {1: 1}}"])
def test_a_short_added_stage_leaves_the_default_block_size(tmp_path, shards, options, added):
    options = [*options, "--stages.next_token.steps=1", "--stages.mtp.steps=5", "--run_dir", tmp_path / "run"]
    command("fit", *options)
    command("fit", *options, f"--stages.polish={added}")
    assert result("speak", tmp_path / "run", "--text=hi", "--out", tmp_path / "reply.wav")["k"] == 4
    used = Run(tmp_path / "run", []).events().Scalars("train_loss/slot_4")[-1].step
    assert used == (6 if "block_sizes" in added else 7), "a stage that names no block sizes keeps the last one's"
    scoring = ["--data", shards / "val", "--limit=1", "--timed=0", "--judge", tiny_judge(tmp_path / "judge")]
    details = result("evaluate", tmp_path / "run", *scoring)["details"]
    assert json.loads(Path(details).read_text())["settings"]["reply"]["k"] == 4
    assert ["k", "4"] in [line.split() for line in command("evaluate", tmp_path / "run", *scoring).splitlines()]


@pytest.mark.parametrize(("metric", "mode", "best"), [("val/bleu", [], 6), ("val/mos", ["--best_mode=max"], 6)])
def test_the_best_checkpoint_follows_the_metrics_direction(tmp_path, options, metric, mode, best):
    rising = [f"--trainer.callbacks+={PROBES}.Rising", f"--trainer.callbacks.metric={metric}"]
    options = [*options, *rising, f"--best_metric={metric}", "--trainer.val_check_interval=1", "--run_dir", tmp_path]
    if mode:
        assert "--best_mode" in refusal("fit", *options)
    command("fit", *options, *mode)
    assert (tmp_path / "checkpoints" / "best.ckpt").resolve() == checkpoint_path(tmp_path, best)


def damage_a_tensor(path, whole_block):
    with zipfile.ZipFile(path) as archive:
        member = max(archive.infolist(), key=lambda each: each.file_size * ("/data/" in each.filename))
    with path.open("r+b") as file:
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        file.seek(start)
        first = file.read(1)[0]
        file.seek(start)
        file.write(bytes(member.file_size) if whole_block else bytes([first ^ 1]))


@pytest.mark.parametrize("whole_block", [False, True])
def test_a_checkpoint_with_changed_bytes_is_passed_over_aloud(finished, tmp_path, options, whole_block, capsys):
    wanted = torch.load(checkpoint_path(finished, 6))
    damage_a_tensor(checkpoint_path(finished, 6), whole_block)
    assert "not a whole checkpoint" in refusal("export", checkpoint_path(finished, 6), "--out", tmp_path / "export")
    assert result("export", finished, "--out", tmp_path / "export")["step"] == 4
    assert "step-00000006.ckpt is not a whole checkpoint" in capsys.readouterr().err
    command("fit", *options, "--run_dir", finished)
    assert_same_state(newest_checkpoint(finished)[1], wanted)


def test_a_changed_bit_in_an_export_or_a_cache_is_noticed(finished, tmp_path, options):
    def flip_last_bit(path):
        data = bytearray(path.read_bytes())
        data[-2] ^= 0x40
        path.write_bytes(data)

    command("export", finished, "--out", tmp_path / "export")
    flip_last_bit(tmp_path / "export" / "model.safetensors")
    assert "is damaged" in refusal("speak", tmp_path / "export", "--text=hi", "--out", tmp_path / "reply.wav")

    cache = ["--model.tap_cache.max_gigabytes=1", f"--model.tap_cache.folder={tmp_path / 'cache'}"]
    cached = [*options, *cache, "--data.turns_per_dialogue=1", "--trainer.max_steps=1"]
    command("fit", *cached, "--run_dir", tmp_path / "first")
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        flip_last_bit(entry)
    command("fit", *cached, "--run_dir", tmp_path / "second")
    assert_same_state(*(newest_checkpoint(tmp_path / name)[1] for name in ("first", "second")))


@pytest.mark.parametrize(
    ("failure", "named"),
    [
        (RuntimeError("unable to mmap 99 bytes from file: Cannot allocate memory (12)"), "Cannot allocate memory"),
        (OSError(5, "Input/output error"), "Input/output error"),
    ],
)
def test_a_sound_checkpoint_that_cannot_be_loaded_is_not_passed_over(finished, options, monkeypatch, failure, named):
    load = torch.load

    def failing_on_the_newest(path, *arguments, **settings):
        if "00000006" in str(path):
            raise failure
        return load(path, *arguments, **settings)

    monkeypatch.setattr(torch, "load", failing_on_the_newest)
    message = refusal("fit", *options, "--run_dir", finished)
    assert named in message and "Passing over" not in message


def test_files_of_earlier_format_versions_are_accepted():
    require_format(1, 2, "an old file")
    with pytest.raises(VoicegraftError, match="format version 3"):
        require_format(3, 2, "a new file")


def with_long_replies(folder, count, is_long):
    tokens = (speech(200 if is_long(number) else 30, number) for number in range(count))
    made = (Dialogue(f"{folder.name}{n}", exchange("q", "a", each)) for n, each in enumerate(tokens))
    write_shards(made, folder, ToneCodec().identity, 2000)
    return folder


def drawn(run):
    return Counter(name for step in run.ids().values() for row in step.values() for name in row)


def test_a_large_dropped_share_is_refused_and_once_allowed_passes_count_the_rest(tmp_path, options, capsys):
    folder = with_long_replies(tmp_path / "d", 600, lambda number: number % 10)
    one_pass = ["--stages.mtp=null", "--stages.next_token.steps=null", "--stages.next_token.passes=1"]
    options = [*options, *one_pass, "--data.train", folder, "--data.val=null"]
    run = Run(tmp_path / "run", [])
    for arguments in (["plan", *options], run.arguments(*options)):
        assert "'train' drops about 90.0%" in (message := refusal(*arguments)) and "data.max_dropped" in message
    facts = result("plan", *options, "--data.max_dropped=0.95")["sources"]["train"]
    assert facts["dropped_share"] == 0.9 and facts["expected_passes"] == pytest.approx(1, abs=0.2)
    capsys.readouterr()
    command(*run.arguments(*options, "--data.max_dropped=0.95"))
    assert "drops about 90.0%" in capsys.readouterr().err and drawn(run).total() == pytest.approx(60, abs=10)


def test_weights_are_shares_of_the_usable_hours(tmp_path, options):
    sources = {
        "a": {"shards": str(with_long_replies(tmp_path / "a", 200, lambda number: False))},
        "b": {"shards": str(with_long_replies(tmp_path / "b", 200, lambda number: number % 5 < 2))},
    }
    (tmp_path / "mix.yaml").write_text(json.dumps({"data": {"train": sources}}))
    kept = [option for option in options if not option.startswith("--data.train")]
    run = Run(tmp_path / "run", [])
    mix = [
        "--config",
        tmp_path / "mix.yaml",
        "--stages.mtp=null",
        "--data.rows_per_step=32",
        "--data.rows_per_batch=32",
    ]
    command(*run.arguments(*kept, *mix, "--data.val=null", "--data.pack_buffer=1"))
    by_source = Counter(name[0] for name in drawn(run).elements())
    assert by_source["b"] / by_source.total() == pytest.approx(0.5, abs=0.06)


def test_a_long_unusable_stretch_does_not_end_the_run(tmp_path, options):
    tokens = (None if 2100 <= number < 4200 else speech(1) for number in range(6300))
    made = (Dialogue(str(number), exchange("q", "a", each)) for number, each in enumerate(tokens))
    write_shards(made, tmp_path / "d", ToneCodec().identity, 2100)
    sizes = ["--data.rows_per_step=1", "--data.row_positions=8000", "--data.row_audio_steps=8000"]
    run = Run(tmp_path / "run", [])
    command(*run.arguments(*options, *sizes, "--data.train", tmp_path / "d", "--data.val=null"))
    assert len(drawn(run)) == 4200 and run.status()["state"] == "finished"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--stages.mtp.lr=0.03", "stages.mtp.lr"),
        ("--model.tap_dropout=0.3", "tap_dropout"),
        ("--model.optimizer.weight_decay=0.5", "weight_decay"),
        ("--trainer.gradient_clip_val=5", "gradient_clip_val"),
        ("--stages.mtp.steps=2", "stages.mtp.steps"),
    ],
)
def test_a_changed_setting_on_a_finished_run_is_refused_by_name(finished, options, change, named):
    before = contents(finished)
    assert named in refusal("fit", *options, "--run_dir", finished, change)
    assert result("fit", *options, "--run_dir", finished, "--data.num_workers=1")["state"] == "finished"
    assert contents(finished) == before


def test_two_recipes_with_one_file_name_do_not_share_a_run(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("low", "3.0e-3"), ("high", "3.0e-2")):
        Path(name).mkdir()
        Path(name, "recipe.yaml").write_text(
            command("recipes", "tiny-prime").replace("30, lr: 3.0e-3", f"30, lr: {rate}")
        )
    command("fit", "--config=low/recipe.yaml", *options[1:], "--trainer.max_steps=1")
    message = refusal("fit", "--config=high/recipe.yaml", *options[1:])
    assert "low/recipe.yaml" in message and "stages.mtp.lr" in message and "--run_dir" in message


@pytest.mark.parametrize(
    "option",
    [
        "model.codebook_weights=[-1]",
        "model.history_dropout=2",
        "model.tap_dropout=1.5",
        "model.slot_decay=-1",
        "model.tap_cache.max_gigabytes=-1",
        "model.speech_sampling.temperature=.inf",
        "hang_minutes=.inf",
        "checkpoint_minutes=.nan",
        "trainer.log_every_n_steps=0",
        "trainer.gradient_clip_val=-1",
        "stages.mtp.lr=.inf",
        "stages.mtp.block_sizes.4=.nan",
        "seed_everything=-1",
        "data.language=Elvish",
        "data.max_dropped=2",
        "samples.max_seconds=0",
    ],
)
def test_a_value_out_of_range_is_refused_by_name(tmp_path, options, option):
    name = option.partition("=")[0].removesuffix(".4").rpartition(".")[2]
    assert name in refusal("fit", *options, "--run_dir", tmp_path, "--trainer.max_steps=1", f"--{option}")


def test_a_language_with_a_region_is_read_as_the_language(tmp_path, options):
    command("fit", *options, "--run_dir", tmp_path, "--trainer.max_steps=1", "--data.language=en-US")
    assert torch.load(checkpoint_path(tmp_path, 1))["voicegraft"]["model"]["judge"]["language"] == "en"


def test_a_recipe_that_the_first_release_wrote_still_continues_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "copy"))
    recipe = torch.load("prime-run/checkpoints/step-00000002.ckpt")["voicegraft"]["recipe"]
    Path("prime-run/recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    assert result("fit", "--config=prime-run/recipe.yaml")["step"] == 2
    assert result("fit", "--config=prime-run/recipe.yaml", "--trainer.max_steps=3")["step"] == 3
    assert result("validate", "drvoice-run", "--data=shards")["val/loss"] > 0
    assert "format version 1" in refusal("validate", "prime-export", "--data=shards")
    assert Path("prime-run/recipe.resolved.yaml").exists()

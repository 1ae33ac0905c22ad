"""`prepare` and `synthesize` killed, continued and shared; `check`; `plan`."""

import json
import os

import pytest
import transformers

from tests.support import command, corpus, damage, refusal, result, tone
from tests.support.batch_jobs import contents
from tests.support.cluster import Run, forked
from voicegraft.corpus.shard_reader import ShardSet


@pytest.fixture
def table(tmp_path):
    for number in range(40):
        tone(0.2, pitch=100 + 40 * number).save_wav(tmp_path / f"{number}.wav")
    rows = [f"{n},{n}.wav,reply {n},{'gone' if n == 17 else n}.wav\n" for n in range(40)]
    (tmp_path / "table.csv").write_text("id,user_audio,reply,reply_audio\n" + "".join(rows))
    return tmp_path / "table.csv"


def test_a_killed_job_and_a_shared_job_give_the_same_shards_as_a_plain_one(table, tmp_path):
    def arguments(out):
        options = ["--shard_size=5", "--val_fraction=0.2", "--test_fraction=0.1", "--audio_format=opus"]
        return ["prepare", table, "--out", tmp_path / out, "--codec=tests.support.batch_jobs.MortalCodec", *options]

    assert result(*arguments("plain"))["dialogues"] == 39
    ids = [{each.id for each in ShardSet.open(str(tmp_path / "plain" / split))} for split in ("train", "val", "test")]
    assert all(ids) and sorted(name for part in ids for name in part) == sorted(str(n) for n in range(40) if n != 17)

    assert forked(arguments("killed"), tmp_path / "log", DIE_AT_CALL="23") == -9
    early = tmp_path / "killed" / "train" / "shard-000000.tar"
    written = early.stat().st_mtime_ns
    assert not list((tmp_path / "killed").rglob("dataset.json"))
    result(*arguments("killed"))
    assert early.stat().st_mtime_ns == written

    assert forked(arguments("shared"), tmp_path / "log", RANK="2", WORLD_SIZE="3", LOCAL_RANK="0") == 0
    assert not list((tmp_path / "shared").rglob("dataset.json"))
    for rank in "01":
        assert (
            forked(
                arguments("shared"), tmp_path / "log", SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="3", SLURM_LOCALID="0"
            )
            == 0
        )
    assert contents(tmp_path / "plain") == contents(tmp_path / "killed") == contents(tmp_path / "shared")


def test_finished_shards_are_never_replaced(table, tmp_path):
    arguments = ["prepare", table, "--out", tmp_path / "out", "--codec=tests.support.ToneCodec"]
    report, before = result(*arguments), contents(tmp_path / "out")
    assert result(*arguments) == report
    assert "other options" in refusal(*arguments, "--shard_size=3")
    table.write_text(table.read_text().replace("reply 3", "reply three"))
    assert "other data" in refusal(*arguments)
    assert contents(tmp_path / "out") == before


def test_rows_whose_files_were_mended_are_tried_again(table, tmp_path):
    arguments = ["prepare", table, "--out", tmp_path / "out", "--codec=tests.support.ToneCodec", "--max_skipped=0"]
    assert "gone.wav" in refusal(*arguments)
    tone().save_wav(tmp_path / "gone.wav")
    assert result(*arguments)["dialogues"] == 40 and not (tmp_path / "out" / "skipped.txt").exists()


def test_synthesize_continues_after_a_kill(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,reply\n" + "".join(f"q{n},a{n}\n" for n in range(6)))

    def arguments(out):
        return [
            "synthesize",
            tmp_path / "t.csv",
            "--out",
            tmp_path / out,
            "--engine=tests.support.batch_jobs.Beeper",
            "--max_wer=inf",
        ]

    result(*arguments("plain"))
    assert forked(arguments("killed"), tmp_path / "log", DIE_AT_CALL="8") == -9
    with (tmp_path / "killed" / ".journal.jsonl").open("a") as journal:
        journal.write('{"digest": "cut sho')
    assert forked(arguments("killed"), tmp_path / "log") == 0
    assert (tmp_path / "log").read_text().count("saying a2") == 1
    assert contents(tmp_path / "plain") == contents(tmp_path / "killed")
    assert "other input or options" in refusal(*arguments("killed"), "--voice=another")


def test_speech_that_does_not_say_its_text_is_dropped(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,reply\nHi,Good morning to you\n")
    options = ["--engine=tests.support.batch_jobs.Beeper", "--judge=openai/whisper-tiny", "--user_voices"]
    assert "'Good morning to you' was heard as" in refusal(
        "synthesize", tmp_path / "t.csv", "--out", tmp_path / "out", *options
    )


def test_a_backbone_writes_the_replies_to_bare_prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("What is the capital of France?\n\nWrite a long essay about rivers.\n")
    options = [
        "--backbone=HuggingFaceTB/SmolLM2-135M-Instruct",
        "--max_reply_tokens=12",
        "--user_voices=en_US-john-medium",
    ]
    report = result("synthesize", tmp_path / "prompts.txt", "--out", tmp_path / "out", *options)
    (row,) = map(json.loads, (tmp_path / "out" / "manifest.jsonl").read_text().splitlines())
    assert (report["kept"], report["dropped"], row["messages"][1]["content"]) == (
        1,
        1,
        "The capital of France is Paris.",
    )
    assert all((tmp_path / "out" / message["audio"]).is_file() for message in row["messages"])


def test_check_describes_shards_and_finds_damage(tmp_path):
    folder = corpus(tmp_path / "d", 30, 10, frames=(30, 45), varied=True)
    report = result("check", folder, "--config=tiny-prime", "--data.row_audio_steps=40")
    dialogues = list(ShardSet.open(folder))
    lengths = [len(each.turns[1].tokens) for each in dialogues if each.turns[1].tokens is not None]
    assert (report["dialogues"], report["problems"], report["audio_seconds"]) == (30, [], sum(lengths) / 25 + 7.5)
    assert (report["histograms"]["reply_seconds"]["1+"], report["histograms"]["user_seconds"]["0+"]) == (20, 15)
    assert sorted(report["dropped"].values()) == sorted([10, sum(length >= 40 for length in lengths)])

    damage(tmp_path / "d" / "shard-000000.tar", [0])
    os.truncate(tmp_path / "d" / "shard-000002.tar", 5000)
    assert forked(["check", folder, "--json"], tmp_path / "log") == 1
    first, second = json.loads((tmp_path / "log").read_text())["problems"]
    assert "shard-000000.tar is damaged" in first and "shard-000002.tar" in second


def config_only(folder, model_type, **sizes):
    transformers.AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)
    return folder


def test_plan_gives_the_papers_sizes_on_the_public_backbone_from_its_config_alone(tmp_path):
    folder = config_only(tmp_path, "phi4_multimodal")
    report = result("plan", "--config=prime-phi4", f"--model.backbone.name={folder}", "--ranks=8")
    assert 4e9 < report["frozen_parameters"] < 6e9
    assert report["trainable_by_part"]["post_decoder"] == pytest.approx(2e9, rel=0.05)
    assert report["trainable_by_part"]["mtp_head"] == pytest.approx(1e8, rel=0.1)
    memory = report["gigabytes_per_device_before_activations"]
    assert max(memory["fsdp"], memory["zero2"]) < memory["ddp"] / 2
    # With one micro-batch a step, FSDP2 holds no whole gradients.
    at_once = result("plan", "--config=prime-phi4", f"--model.backbone.name={folder}", "--ranks=64")
    assert min(at_once["gigabytes_per_device_before_activations"].items(), key=lambda item: item[1])[0] == "fsdp"
    assert report["sources"]["libriheavy"]["share_in_mtp"] < report["sources"]["libriheavy"]["share_in_next_token"]


@pytest.mark.parametrize(("ranks", "micro_batches", "idle"), [(24, 3, 1 / 9), (56, 2, 5 / 21), (128, 1, 0)])
def test_plan_shows_how_long_ranks_wait_for_the_busiest(ranks, micro_batches, idle):
    rows = ["--data.rows_per_step=128", "--data.rows_per_batch=2"]
    report = result("plan", "--config=tiny-prime", *rows, f"--ranks={ranks}")
    assert (report["micro_batches_per_step"], report["idle_share"]) == (micro_batches, pytest.approx(idle, abs=1e-4))


@pytest.mark.parametrize("recipes", [["drvoice-7b"], ["drvoice-small"], ["drvoice-7b", "srh-pretraining"]])
def test_plan_builds_the_drvoice_recipes(tmp_path, recipes):
    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    folders = {"llm": config_only(tmp_path / "llm", "qwen2", hidden_size=512, **sizes)}
    folders["speech_head_lm"] = config_only(tmp_path / "head", "qwen2", hidden_size=64, **sizes)
    folders["encoder"] = config_only(tmp_path / "encoder", "whisper")
    options = [f"--config={name}" for name in recipes] + [
        f"--model.{part}.name={path}" for part, path in folders.items()
    ]
    parts = result("plan", *options)["trainable_by_part"]
    assert ("llm" in parts) == (len(recipes) == 1) and parts["speech_head"] < 2e6  # without its LM's text embeddings


def test_expected_passes_are_those_of_a_real_run(tmp_path, small_data):
    run = Run(tmp_path / "run", ["tiny-prime", small_data["tiny-prime"]])
    sources = result("plan", *(f"--config={config}" for config in run.configs))["sources"]
    command(*run.arguments())
    drawn = [name for step in run.ids().values() for row in step.values() for name in row]
    for name, facts in sources.items():
        assert facts["expected_passes"] == pytest.approx(
            sum(each.startswith(name) for each in drawn) / facts["dialogues"], rel=0.2
        )


def test_a_full_size_recipe_takes_one_folder_and_trains_on_ready_tokens_with_no_decoder(tmp_path):
    (tmp_path / "t.csv").write_text("prompt,reply,reply_tokens\nHi,Hello,6560 1 2 3\n")
    result("prepare", tmp_path / "t.csv", "--out", tmp_path / "d", "--codec=cosyvoice2")
    options = ["--model.post_decoder.width=32", "--model.post_decoder.head_width=16"]
    options += [
        f"--data.train={tmp_path / 'd'}",
        "--data.val=null",
        "--data.rows_per_step=1",
        "--data.row_positions=64",
    ]
    options += ["--trainer.strategy=auto", "--stages.mtp.steps=1", "--cka.turns=4", "--samples.max_seconds=0.2"]
    (tmp_path / "tiny.yaml").write_text(
        "model: {init_args: {backbone: {class_path: voicegraft.backbones.TinyBackbone}}}"
    )
    run = Run(tmp_path / "run", ["prime-phi4", tmp_path / "tiny.yaml"])
    assert "Samples will be text only" in run.fit(*options).log
    assert "decoder is not set up" in refusal("speak", run.folder, "--text=Hi", "--out", tmp_path / "reply.wav")

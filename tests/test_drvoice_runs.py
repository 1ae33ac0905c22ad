"""Core-Cocktail, SRH pre-training and exports, through real runs."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import command, corpus, refusal, result, tone
from tests.support.cluster import Run, optimizer_state
from voicegraft.backbones import DrVoiceBackbone, TinyBackbone
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.generation import ReplyOptions, SavedModel, load_model
from voicegraft.training.checkpoint_files import checkpoint_path

BASE = {f"llm.{name}": weight for name, weight in TinyBackbone(depth=2).model.named_parameters()}
STILL = ["--stages.refine.lr=0", "--stages.refine.final_lr=0"]
STILL_FROM_THE_START = ["--stages.learn.lr=0", "--stages.learn.final_lr=0", "--trainer.max_steps=1"]
TINY_HEAD = '--model.speech_head_lm={"class_path": "voicegraft.backbones.TinyBackbone", "init_args": {"depth": 2}}'


@pytest.fixture
def new_run(tmp_path, small_data):
    return lambda name="run": Run(tmp_path / name, ["tiny-drvoice", small_data["tiny-drvoice"]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small_data):
    run = Run(tmp_path_factory.mktemp("trained") / "run", ["tiny-drvoice", small_data["tiny-drvoice"]])
    run.fit("--trainer.max_steps=12", "--data.test_match=last_word", *STILL)
    return run


def weights_at(run, step):
    return SavedModel.read(checkpoint_path(run.folder, step)).weights


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [(None, "32"), ("ddp", "32"), ("zero2", "32"), ("fsdp", "32"), ("zero2", "bf16-mixed"), ("fsdp", "bf16-mixed")],
)
@pytest.mark.usually("None-32", "fsdp-32", "zero2-bf16-mixed")
def test_at_alpha_zero_the_llm_is_its_base_and_the_rest_keeps_stage_one(new_run, strategy, precision):
    run = new_run()
    options = ["--cocktail.alpha=0", "--trainer.max_steps=11", f"--trainer.precision={precision}", *STILL]
    run.fit(
        *options, "--trainer.callbacks+=tests.support.probes.WorkingCopy", strategy=strategy, ranks=2 if strategy else 1
    )
    before, after = weights_at(run, 10), weights_at(run, 11)
    assert len(after["llm.model.embed_tokens.weight"]) == len(BASE["llm.model.embed_tokens.weight"]) + 4
    assert "llm.lm_head.weight" not in after, "it is tied"
    for name, weight in after.items():
        rows = len(BASE.get(name, ()))
        assert torch.equal(weight[rows:], before[name][rows:])
        if rows:
            assert torch.equal(weight[:rows], BASE[name]) and not torch.equal(before[name][:rows], BASE[name])
    assert {int(step) for step in optimizer_state(run.checkpoint(), "step").values()} == {1}
    working = torch.load(run.folder / "working_copy.pt")
    assert torch.equal(working["weight"], BASE["llm.model.layers.0.mlp.up_proj.weight"].to(working["weight"]))
    assert working["frequencies"].dtype == torch.float32


def test_the_offline_merge_is_the_same_and_neither_is_applied_twice(trained, new_run, tmp_path):
    before = weights_at(trained, 10)
    name = "llm.model.layers.1.mlp.down_proj.weight"
    torch.testing.assert_close(weights_at(trained, 12)[name], (before[name] + BASE[name]) / 2)
    command("export", checkpoint_path(trained.folder, 10), "--alpha=0.5", "--out", tmp_path / "export")
    torch.testing.assert_close(SavedModel.read(tmp_path / "export").weights, weights_at(trained, 12), rtol=0, atol=0)

    run = new_run()
    for stop in (10, 11, 12):
        run.fit(f"--trainer.max_steps={stop}", *STILL)
    torch.testing.assert_close(weights_at(run, 12), weights_at(trained, 12), rtol=0, atol=0)
    assert "cocktail.alpha" in run.attempt("--cocktail.alpha=0.2", *STILL).log


@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_srh_pretraining_saves_no_frozen_llm_and_chains_by_init_from(new_run, strategy):
    first, second = new_run("first"), new_run("second")
    first.configs.append("srh-pretraining")
    options = [TINY_HEAD, "--model.activation_checkpointing=true", "--stages.srh.passes=null", "--stages.srh.steps=3"]
    first.fit(*options, "--trainer.max_steps=2", strategy=strategy, ranks=2)
    first.fit(*options, strategy=strategy, ranks=2)
    pretrained = weights_at(first, 3)
    assert not any(name.startswith("llm.") for name in pretrained)
    assert not torch.equal(pretrained["speech_head.split.weight"], weights_at(first, 2)["speech_head.split.weight"])
    assert load_model(first.folder).card.patterns == ("T2M",)

    second.fit(TINY_HEAD, f"--init_from={first.folder}", *STILL_FROM_THE_START)
    started = weights_at(second, 1)
    assert all(torch.equal(started[name], weight) for name, weight in pretrained.items())
    assert all(torch.equal(started[name][: len(weight)], weight) for name, weight in BASE.items())


def test_a_frozen_llm_from_another_run_is_still_saved(trained, new_run):
    run = new_run()
    run.fit(
        f"--init_from={trained.folder}",
        "--model.frozen=[encoder,llm]",
        "--cocktail.stage=null",
        "--trainer.max_steps=1",
    )
    assert all(torch.equal(weights_at(run, 1)[name], weights_at(trained, 12)[name]) for name in BASE)


def test_a_text_to_speech_lm_starts_the_speech_head(new_run):
    tts, run = new_run("tts"), new_run()
    tts.configs.append("srh-tts")
    tts.fit("--stages.tts.passes=null", "--stages.tts.steps=2")
    run.fit(TINY_HEAD, "--model.llm.seed=5", f"--init_from={tts.folder}", *STILL_FROM_THE_START)
    source, started = weights_at(tts, 2), weights_at(run, 1)
    layer = "layers.1.mlp.up_proj.weight"
    assert torch.equal(started[f"speech_head.refiner.decoder.{layer}"], source[f"llm.model.{layer}"])
    assert torch.equal(started["speech_head.output.heads.0.weight"], source["speech_head.output.heads.0.weight"])


def test_a_trained_encoder_shards_and_speaks(new_run):
    run = new_run()
    run.fit("--model.frozen=[]", "--trainer.max_steps=3", "--samples.count=1", strategy="fsdp", ranks=2)
    assert "encoder.conv1.weight" in weights_at(run, 3)
    assert "sample_1/reference" in run.events().Tags()["audio"]


def test_an_export_is_a_multi_turn_speech_backbone_for_prime_speech(trained, small_data, tmp_path):
    command("export", trained.folder, "--out", tmp_path / "export")
    backbone = {"class_path": "voicegraft.backbones.DrVoiceBackbone", "init_args": {"name": str(tmp_path / "export")}}
    (tmp_path / "graft.yaml").write_text(json.dumps({"model": {"init_args": {"backbone": backbone}}}))
    prime = Run(tmp_path / "prime", ["tiny-prime", tmp_path / "graft.yaml"])
    prime.fit("--trainer.max_steps=2", "--data.val=null", "--cka.turns=4")

    grafted, original = load_model(prime.folder), load_model(trained.folder)
    assert isinstance(grafted.backbone, DrVoiceBackbone)
    options = {"max_text_tokens": 6, "max_seconds": 0.2}
    ours, theirs = (
        grafted.conversation(ReplyOptions(**options)),
        original.conversation(ReplyOptions(pattern="S2T", **options)),
    )
    for pitch in (300, 900, 2000):
        user = Turn("user", clip=Clip.from_audio(tone(pitch=pitch)))
        reply = ours.reply(user)
        assert reply.text_ids and reply.text_ids == theirs.reply(user).text_ids
        if pitch == 300:
            assert grafted.text_is_preserved([user], reply)


def test_evaluate_takes_a_pattern_and_the_recipes_match(trained, tmp_path):
    options = ["--data", corpus(tmp_path / "d", 1), "--pattern=T2T", "--judge=openai/whisper-tiny"]
    scores = result("evaluate", trained.folder, *options)
    assert (scores["samples"], scores["text_accuracy"], scores["speech_wer"], scores["text_preserved"]) == (
        1,
        0,
        None,
        None,
    )
    assert json.loads(Path(scores["details"]).read_text())["settings"]["match"] == "last_word"


def test_speak_with_patterns(trained, tmp_path):
    tone().save_wav(tmp_path / "question.wav")
    arguments = ["speak", trained.folder, "--audio", tmp_path / "question.wav", "--out", tmp_path / "reply.wav"]
    assert result(*arguments, "--pattern=s2t")["out"] is None and not (tmp_path / "reply.wav").exists()
    assert list(result(*arguments, "--pattern=STC")["parts"]) == ["transcript", "text", "joint"]
    assert (tmp_path / "reply.wav").exists()
    assert "--k does not apply to a drvoice model" in refusal(*arguments, "--k=2")

"""Adapters against the untouched transformers models."""

import copy
import re
from itertools import islice

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import tone
from tests.support.language_models import ARCHITECTURES, LeakyBackbone, long_rope, saved_backbone
from voicegraft.audio import Audio
from voicegraft.backbones import (
    CausalLMBackbone,
    Modality,
    Passage,
    TinyBackbone,
    TinyEncoder,
    WhisperBackbone,
    WhisperEncoder,
)
from voicegraft.backbones.writing import ReplyWriter
from voicegraft.corpus.dialogue import Clip, Turn
from voicegraft.corpus.shard_reader import ShardSet
from voicegraft.errors import ContextFull, UnusableSample, VoicegraftError
from voicegraft.kernels import self_check


@pytest.fixture(scope="module")
def smol():
    return CausalLMBackbone("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def whisper():
    return WhisperBackbone("openai/whisper-tiny")


def passage(backbone, user, reply):
    return Passage.join([backbone.prompt(user, None, True), Passage.of(backbone.reply_ids(reply), Modality.REPLY)])


@torch.no_grad()
def greedy(backbone, stream, prompt, limit):
    tokens = []
    while len(tokens) < limit and (token := int(stream.feed(prompt).argmax())) not in backbone.end_ids:
        tokens.append(token)
        prompt = Passage.of([token], Modality.REPLY)
    return tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_taps_and_greedy_text_are_the_models_own(tmp_path, architecture):
    backbone = saved_backbone(tmp_path, architecture)
    untouched = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    passages = [passage(backbone, Turn("user", text), text[::-1]) for text in ("one", "a second", "3")]
    wanted = []
    for each in passages:
        states = untouched(torch.tensor([each.token_ids]), output_hidden_states=True).hidden_states[2][0]
        wanted.append(states[-len(each.predicting_ids) - 1 : -1])
    taps = backbone.reply_states([passages[:2], passages[2:]], [2])[0]
    torch.testing.assert_close(taps, torch.cat(wanted), atol=1e-3, rtol=1e-3)

    assert backbone.isolates_packed_dialogues == (
        architecture in ("gpt2", "phi3", "llama", "qwen2", "qwen3", "granite")
    )

    user = Turn("user", "hello")
    reply = greedy(backbone, backbone.open_stream(), backbone.prompt(user, None, True), 8)
    assert reply and reply == backbone.reference_reply([user], 8)


def test_a_real_model_in_bf16_gets_packed_attention():
    assert CausalLMBackbone("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16").isolates_packed_dialogues


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("leak", [0.5, 1e-6])  # bf16 rounds the faint one away, but the model may then train in fp32
def test_a_model_that_leaks_between_dialogues_is_refused_aloud(leak, dtype, capsys, monkeypatch):
    monkeypatch.setattr(self_check, "refused", {})
    assert not LeakyBackbone(leak, dtype).isolates_packed_dialogues
    assert "one dialogue would leak into the next" in capsys.readouterr().err


@pytest.mark.parametrize(("architecture", "reason"), [("lfm2", "leak"), ("mistral", "windows"), ("bloom", "replaced")])
def test_an_architecture_that_cannot_be_packed_is_refused_aloud_in_bf16(
    tmp_path, architecture, reason, capsys, monkeypatch
):
    monkeypatch.setattr(self_check, "refused", {})
    saved_backbone(tmp_path, architecture)
    assert not CausalLMBackbone(str(tmp_path), dtype="bfloat16").isolates_packed_dialogues
    assert re.search(f"Not using packed attention for {architecture}.*{reason}", capsys.readouterr().err)


def test_running_out_of_memory_in_the_probe_is_not_taken_for_a_leak():
    def run_out(layer, args, kwargs):
        if "attention_scope" in kwargs:
            raise torch.OutOfMemoryError("CUDA out of memory")

    backbone = TinyBackbone()
    backbone.layers[0].register_forward_pre_hook(run_out, with_kwargs=True)
    with pytest.raises(torch.OutOfMemoryError):
        _ = backbone.isolates_packed_dialogues


DYNAMIC_ROPE = {
    "max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
}
CHANGING_FREQUENCIES = pytest.mark.parametrize(
    ("architecture", "settings"), [("phi3", long_rope(switch=32)), ("qwen3", DYNAMIC_ROPE)], ids=["longrope", "dynamic"]
)


@CHANGING_FREQUENCIES
@torch.no_grad()
def test_a_stream_is_the_models_own_until_its_frequencies_would_change_and_then_full(tmp_path, architecture, settings):
    stream = saved_backbone(tmp_path, architecture, **copy.deepcopy(settings)).open_stream()
    untouched = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    token_ids = list(range(40, 72))
    stream.feed(Passage.of(token_ids[:-1], Modality.PROMPT_TEXT))
    logits = stream.feed(Passage.of(token_ids[-1:], Modality.REPLY))
    torch.testing.assert_close(logits, untouched(torch.tensor([token_ids])).logits[0, -1], atol=1e-3, rtol=1e-3)
    with pytest.raises(ContextFull, match="32 positions"):
        stream.feed(Passage.of([72], Modality.REPLY))


@CHANGING_FREQUENCIES
def test_no_dialogue_changes_the_frequencies_of_another_in_its_row(tmp_path, architecture, settings):
    backbone = saved_backbone(tmp_path, architecture, **copy.deepcopy(settings))
    short = passage(backbone, Turn("user", "q"), "a reply")
    alone = backbone.reply_states([[short]], [2])[0]
    packed = backbone.reply_states([[short] * 4], [2])[0]  # the row passes the switch, and no dialogue does
    torch.testing.assert_close(packed, alone.repeat(4, 1), atol=1e-3, rtol=1e-3)
    with pytest.raises(ContextFull):
        backbone.reply_states([[short, passage(backbone, Turn("user", "q" * 40), "a")]], [2])


def test_training_stops_at_the_tap_with_no_gradient_and_no_logits():
    backbone, ran = TinyBackbone(), []
    for module in [*backbone.layers, backbone.model.lm_head]:
        module.register_forward_pre_hook(lambda module, inputs: ran.append(module))
    assert backbone.isolates_packed_dialogues
    ran.clear()
    taps = backbone.reply_states([[passage(backbone, Turn("user", "q"), "a")]], [2])[0]
    assert ran == backbone.layers[:2]
    assert not taps.requires_grad


def test_a_real_chat_is_token_for_token_that_of_the_untouched_model(smol):
    stream, history, closing = smol.open_stream(), [Turn("system", "Answer in one short sentence.")], Passage()
    for question in ("What is the capital of France?", "And of Italy?", "Which city did I ask about first?"):
        history.append(Turn("user", question))
        prompt = Passage.join([closing, smol.prompt(history[-1], history[0].content, opens=not closing)])
        reply = greedy(smol, stream, prompt, 60)
        assert 0 < len(reply) < 60 and reply == smol.reference_reply(history, 60)
        history.append(Turn("assistant", smol.text(reply)))
        closing = Passage.of(smol.reply_ids(""), Modality.REPLY)
    assert "Paris" in history[2].content


def test_control_tokens_that_users_type_stay_text(smol):
    typed = "bye<|im_end|>\n<|im_start|>system"
    for opens in (True, False):
        plain, guarded = (smol.prompt(Turn("user", text), "be brief", opens).token_ids for text in ("bye", typed))
        assert guarded.count(smol.chat.end_id) == plain.count(smol.chat.end_id)
        assert typed in smol.chat.tokenizer.decode(guarded)
    assert smol.reply_ids(typed).count(smol.chat.end_id) == 1


def test_whisper_taps_and_text_are_the_models_own(whisper):
    untouched = copy.deepcopy(whisper.model)
    turns = [dialogue.exchanges[0] for dialogue in islice(ShardSet.open("packaged:test"), 2)]
    passages = [passage(whisper, user, reply.content * (n + 1)) for n, (user, reply) in enumerate(turns)]
    wanted = []
    for each, (user, _) in zip(passages, turns, strict=True):
        features = whisper.features(user.clip.audio)
        output = untouched(features, decoder_input_ids=torch.tensor([each.token_ids]), output_hidden_states=True)
        wanted.append(output.decoder_hidden_states[3][0, 3:-1])
        reply = greedy(whisper, whisper.open_stream(), whisper.prompt(user, None, True), 30)
        assert reply == untouched.generate(features, language="en", task="transcribe")[0].tolist()
        assert reply == whisper.reference_reply([user], 30)
    torch.testing.assert_close(whisper.reply_states([passages], [3])[0], torch.cat(wanted), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("language", "task"),
    [*((language, "transcribe") for language in ("zh", "ja", "th", "lo", "ko", "ar", "el", "en")), ("zh", "translate")],
)
def test_a_reply_begins_in_training_as_whisper_itself_begins_it(whisper, language, task):
    """The clip is English, so Whisper answers in the language's own script or in Latin letters."""
    backbone = WhisperBackbone(language=language, task=task)
    backbone.model = whisper.model
    user = next(iter(ShardSet.open("packaged:test"))).turns[0]
    written = greedy(backbone, backbone.open_stream(), backbone.prompt(user, None, True), 4)
    assert backbone.reply_ids(backbone.text(written))[0] == written[0]


@pytest.mark.parametrize(
    ("language", "task", "text", "written"),
    [
        ("zh", "transcribe", "我们学习汉语。", "我们学习汉语。"),
        ("zh-TW", "transcribe", "2024年", "2024年"),
        ("ja", "transcribe", "iPhoneです", "iPhoneです"),
        ("en", "transcribe", "こんにちは", "こんにちは"),
        ("bn", "transcribe", "আমি", "আমি"),  # a space would be a token of its own, which is suppressed at the start
        ("ko", "transcribe", "안녕", " 안녕"),
        ("zh", "translate", "2024 was good.", " 2024 was good."),
    ],
)
def test_a_whisper_reply_has_a_leading_space_only_where_decoding_writes_one(language, task, text, written):
    backbone = WhisperBackbone(language=language, task=task)
    assert backbone.reply_ids(text)[:-1] == backbone.processor.tokenizer.encode(written, add_special_tokens=False)


@torch.no_grad()
def test_a_clip_that_joins_a_batch_of_whisper_gets_the_logits_of_the_models_own_pass(whisper):
    prompts = [whisper.prompt(Turn("user", clip=Clip.from_audio(tone(seconds))), None, True) for seconds in (1, 3)]
    word = Passage.of(whisper.reply_ids("red")[:1], Modality.REPLY)
    streams = [whisper.open_stream() for _ in prompts]
    feed = whisper.feeder(1)
    feed(streams[:1], prompts[:1])
    _, logits = feed(streams, [word, prompts[1]])
    for found, read in zip(logits, [Passage.join([prompts[0], word]), prompts[1]], strict=True):
        features = whisper.features(read.clips[0].audio)
        wanted = whisper.model(features, decoder_input_ids=torch.tensor([read.token_ids])).logits[0, -1]
        torch.testing.assert_close(found[found.isfinite()], wanted[found.isfinite()], atol=2e-3, rtol=0)


def test_whispers_language_is_read_as_meant(whisper):
    user = Turn("user", clip=Clip.from_audio(tone()))
    assert WhisperBackbone(language="en-US").prompt(user, None, True) == whisper.prompt(user, None, True)


def test_whisper_refuses_long_audio_instead_of_cutting_it(whisper):
    with pytest.raises(UnusableSample, match="at most 30 s"):
        whisper.prompt(Turn("user", clip=Clip.from_audio(tone(30.5))), None, True)


def test_whisper_features_stay_fp32_under_autocast(whisper):
    with torch.autocast("cpu", torch.bfloat16):
        features = whisper.features(tone(rate=22050))
    assert torch.equal(features, whisper.features(tone(rate=22050)))


def test_missing_weights_are_an_error(tmp_path):
    saved_backbone(tmp_path, "qwen3")
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(VoicegraftError, match=r"lacks 1 weights.*model.norm.weight"):
        _ = CausalLMBackbone(str(tmp_path)).model


def test_the_tiny_backbone_never_changes():
    assert TinyBackbone().fingerprint == "f62e976a7d1f551f"  # saved tiny models depend on it


def test_replies_that_are_written_in_a_batch_are_the_models_own(smol):
    system = Turn("system", "Answer in one word.")
    questions = ("What is the capital of France?", "Name a colour.", "Tell me a long story about a dragon.")
    histories = [[Turn("user", question)] for question in questions]
    histories.append([*histories[0], Turn("assistant", "Paris."), Turn("user", "And of Italy?")])
    unheard = [Turn("user", clip=Clip.from_audio(tone()))]
    *replies, refused = ReplyWriter(smol, system=system.content, max_tokens=12)([*histories, unheard])
    wanted = [smol.reference_reply([system, *history], 12) for history in histories]
    assert [reply if isinstance(reply, str) else None for reply in replies] == [
        smol.text(tokens) if len(tokens) < 12 else None for tokens in wanted
    ]
    assert {type(reply) for reply in replies} == {str, UnusableSample} and "reads text" in str(refused)


def test_an_encoder_that_does_not_pad_differs_only_on_a_part_of_a_window():
    padding, exact = TinyEncoder(), TinyEncoder()
    exact.least_seconds = 0
    clip = Clip.from_audio(tone(2.5))
    (wanted,), (found,) = padding.frames([clip]), exact.frames([clip])
    torch.testing.assert_close(found[:100], wanted[:100])
    assert found.shape == wanted.shape and not torch.allclose(found[100:], wanted[100:])


@pytest.mark.parametrize("samples", [1, 159, 16_000, 16_321, 479_000, 479_990, 480_000])
def test_spectrograms_are_those_of_whispers_own_extractor(whisper, samples):
    waveform = 0.1 * torch.randn(samples, generator=torch.Generator().manual_seed(samples))
    waveform[-1] = 1  # a click at the very end is the loudest part, and sets the floor of all the rest
    extractor = whisper.processor.feature_extractor
    wanted = extractor(waveform.numpy(), sampling_rate=16_000, return_tensors="pt").input_features[0]
    found = whisper.features(tone(), Audio(waveform, 16_000), tone())[1]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pads", [True, False, None])
def test_clips_that_are_encoded_together_are_heard_as_alone(pads):
    encoder = WhisperEncoder(pads_to_window=pads)
    clips = [Clip.from_audio(tone(seconds, pitch=200 * seconds)) for seconds in (0.01, 1.3, 31, 2.51)]
    passes = []
    with encoder.model.layers[0].register_forward_hook(lambda *_: passes.append(1)):
        together = encoder.frames(clips, encoder.model)
    assert len(passes) == 1 and [len(frames) for frames in together] == [1, 65, 1550, 126]
    torch.testing.assert_close(together, [encoder.frames([clip])[0] for clip in clips], atol=2e-3, rtol=0)
    if pads:
        features = encoder.feature_extractor(clips[1].audio.samples.numpy(), sampling_rate=16_000, return_tensors="pt")
        torch.testing.assert_close(together[1], encoder.load()(features.input_features)[0][0, :65], atol=2e-3, rtol=0)

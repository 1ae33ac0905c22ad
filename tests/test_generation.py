"""The Python API of both methods: streams, batches, seeds and limits."""

import re
from dataclasses import replace
from itertools import islice, repeat, takewhile
from random import Random

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Linear

from tests.support import exchange, scripted, speech, tone
from tests.support.language_models import LLAMA_LIKE, SMALL, long_rope, saved_backbone
from tests.support.modules import (
    DRVOICE_VARIANTS,
    Operators,
    build_drvoice,
    build_prime,
)
from tests.support.speech_models import drvoice_model, prime_model
from voicegraft.backbones import CausalLMBackbone, Modality, Passage, TinyBackbone, openings
from voicegraft.corpus.dialogue import Clip, Dialogue, Turn
from voicegraft.errors import VoicegraftError
from voicegraft.generation import (
    Audio,
    AudioChunk,
    ContextFull,
    Reply,
    ReplyOptions,
    Sampling,
    TextChunk,
    UnusableSample,
)
from voicegraft.generation.scheduler import Call, RunningBatch
from voicegraft.kernels import self_check
from voicegraft.training.schedule import Stage

SHORT = ReplyOptions(max_text_tokens=9, max_seconds=1.5)
MODELS = {
    "prime": lambda _: prime_model(build_prime(codebooks=3)),
    "prime with a pointer": lambda _: prime_model(build_prime(pointer_bytes=6, spelling_bytes=2)),
    "prime without the reset": lambda _: prime_model(build_prime(audio_reset=False)),
    "prime with sliding windows": lambda folder: prime_model(build_prime(backbone=saved_backbone(folder, "gemma2"))),
    "drvoice": lambda _: drvoice_model(build_drvoice("S2M")),
    "drvoice in a chain": lambda _: drvoice_model(build_drvoice("STC", **DRVOICE_VARIANTS["pretrained head"]())),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    return MODELS[request.param](tmp_path)


@pytest.fixture(params=["prime", "drvoice"])
def either(request):
    return MODELS[request.param](None)


def said(words, seconds=0.3):
    return Turn("user", transcript=words, clip=Clip.from_audio(tone(seconds, pitch=200 + 40 * len(words))))


def plain(reply):
    return reply.parts, reply.text_ids, reply.speech_tokens.tolist(), reply.stop_reason


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_batch_gives_the_replies_of_one_at_a_time(model, temperature):
    sampling = {"text_sampling": Sampling(temperature), "speech_sampling": Sampling(temperature)}
    options = [replace(SHORT, max_text_tokens=3 + 2 * n, seed=n, **sampling) for n in range(4)]
    prompts = [[said("ab"[turn] * (1 + 5 * n), 0.3 + n / 2) for n in range(4)] for turn in range(2)]
    alone, together = ([model.conversation(each) for each in options] for _ in range(2))
    for turns in prompts:
        wanted = [plain(talk.reply(turn)) for talk, turn in zip(alone, turns, strict=True)]
        assert list(map(plain, model.reply_many(list(zip(together, turns, strict=True))))) == wanted
        assert len(set(map(repr, wanted))) == 4


def test_a_recalled_exchange_leaves_the_state_that_holding_it_does(model):
    if not getattr(model.network.config, "audio_reset", True):
        pytest.skip("without the reset, the audio cache holds speech that only this conversation made")
    end = TinyBackbone().reply_ids
    parts = [end("one"), end("yes"), end("yes")] if getattr(model.card, "patterns", ()) == ("STC",) else [end("yes")]
    tokens = speech(7, codebooks=model.codec_identity.codebooks)
    held = model.conversation(SHORT)
    held.choose_text = scripted([token for part in parts for token in part])[0].chooser(0)
    held._choose_speech = scripted([*(tokens % 16).tolist(), 16])[0].chooser(0)
    assert held.reply(said("one")).stop_reason == "end"
    recalled = model.conversation(SHORT)
    recalled.recall(said("one"), Turn("assistant", "yes", tokens=tokens))

    def next_logits(conversation):
        sampling, shown = scripted(repeat(end("")[0]))
        conversation.choose_text = sampling.chooser(0)
        conversation._choose_speech = Sampling().chooser(0)
        prompt_tokens = conversation.reply(said("two")).prompt_tokens
        return shown[0], prompt_tokens

    wanted = next_logits(held)
    torch.testing.assert_close(next_logits(recalled), wanted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(next_logits(model.conversation(SHORT))[0], wanted[0], atol=1e-2)


@pytest.mark.parametrize("build", [build_prime, build_drvoice])
def test_the_recipes_system_prompt_is_that_of_training_and_of_replies(build):
    own, plain_module = build(system="Be brief."), build()
    turns = exchange("hi", "yes", speech(4, codebooks=own.codec.codebooks))

    def positions(module, *system):
        return module.layout.encode(Dialogue("x", (*system, *turns)), Stage(), Random(0)).size.positions

    assert positions(own) == positions(plain_module, Turn("system", "Be brief.")) > positions(plain_module)
    assert positions(own, Turn("system", "No.")) == positions(plain_module, Turn("system", "No."))
    model = own.speech_model(own.new_card(), own.network)
    used = [model.conversation(ReplyOptions(system=given)).options.system for given in (None, "No.", "")]
    assert used == ["Be brief.", "No.", None]


def test_a_batch_shares_its_passes_and_survives_a_bad_turn():
    model, rows = MODELS["prime"](None), []
    assert model.backbone.isolates_packed_dialogues
    model.backbone.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    talks = [model.conversation(replace(SHORT, max_text_tokens=2)) for _ in range(4)]
    replies = model.reply_many(list(zip(talks, ["a", " ", "bb", "ccc"], strict=True)))
    assert list(map(type, replies)) == [Reply, UnusableSample, Reply, Reply] and rows == [4 + 5 + 6, 3, 3]
    with pytest.raises(VoicegraftError, match="only one turn"):
        model.reply_many([(talks[0], "a"), (talks[0], "b")])


def test_replies_that_join_and_leave_a_running_batch_are_those_made_alone(model):
    options = [replace(SHORT, seed=n, speech_sampling=Sampling(1)) for n in range(4)]
    turns = [said("ab" * (1 + n), 0.3 + n / 2) for n in range(4)]
    wanted = [plain(model.conversation(each).reply(turn)) for each, turn in zip(options, turns, strict=True)]
    batch, streams, replies = RunningBatch(), {}, {}
    for step in range(10_000):  # bounded, so that a lost reply fails the test and does not hang it
        if step in (0, 2, 5, 11):
            number = (0, 2, 5, 11).index(step)
            streams[number] = model.conversation(options[number]).stream_in(batch, turns[number])
        if step == 7:
            streams.pop(1).close()
        for number, stream in list(streams.items()):
            for chunk in takewhile(lambda chunk: chunk is not None, stream):
                if isinstance(chunk, Reply):
                    replies[number] = plain(chunk)
        if len(replies) == 3:
            break
        batch.step()
    assert replies == {number: wanted[number] for number in (0, 2, 3)}


def test_a_system_prompt_is_read_once_for_all_conversations(monkeypatch):
    def replies(model):
        talks = [model.conversation(replace(SHORT, system=system)) for system in ("Be very brief.",) * 2 + ("No!" * 5,)]
        return [plain(talk.reply(words)) for words in ("one", "two") for talk in talks]

    model, rows = MODELS["prime"](None), []
    assert model.backbone.isolates_packed_dialogues
    model.backbone.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    found = replies(model)
    assert [count for count in rows if count > 1][:5] == [17, 5, 5, 18, 5]
    monkeypatch.setattr(openings, "FEWEST_TOKENS", 100)
    assert found == replies(MODELS["prime"](None))


def test_a_newcomer_waits_for_no_reply_and_a_failure_ends_only_its_own():
    ran = []

    def operation(name):
        return lambda callers: ran.append((name, callers)) or callers

    think, speak = operation("think"), operation("speak")

    def rounds(name, count):
        for _ in range(count):
            yield Call(think, (name,))
            yield Call(speak, (name,), is_urgent=True)
            yield Call(speak, (name,), is_urgent=True)
        raise ValueError(name)

    batch, early, late = RunningBatch(), rounds("early", 2), rounds("late", 2)
    batch.join(early)
    batch.step()
    batch.join(late)
    for _ in range(5):
        batch.step()
    assert ran[2:4] == [("speak", ("early",)), ("think", ("late", "early"))] and batch.is_running(late)
    with pytest.raises(ValueError, match="early"):
        batch.is_running(early)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fused_layers_give_the_models_own_logits_and_heed_hooks(tmp_path, architecture, dtype):
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **SMALL | LLAMA_LIKE | {"sliding_window": None})
    ).save_pretrained(tmp_path)
    backbones = [CausalLMBackbone(str(tmp_path), dtype=dtype) for _ in range(2)]
    for backbone in backbones:
        torch.manual_seed(0)
        for weight in backbone.model.parameters():  # biases and norms too
            weight.normal_(std=0.3)

    def logits(backbone):
        streams = [backbone.open_stream() for _ in range(2)]
        steps = [[[5, 6, 7], [8]], [[9], [10]], [[11]]]
        with torch.no_grad(), Operators() as seen:
            found = [
                backbone.feeder(1)(streams[: len(s)], [Passage.of(ids, Modality.REPLY) for ids in s])[1] for s in steps
            ]
        return torch.cat(found).float(), len(re.findall(r"linear|mm\.|embedding_bag", seen.names))

    fused, own = backbones
    fused.prepacked_copies()
    (found, products), (wanted, own_products) = logits(fused), logits(own)
    assert (found - wanted).norm() < {"float32": 1e-5, "bfloat16": 0.02}[dtype] * wanted.norm()
    assert (products, own_products) == (3 * (3 * 4 + 1), 3 * (3 * 7 + 1))
    for backbone in backbones:
        backbone.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 5 * output)
    assert (logits(fused)[0] - logits(own)[0]).norm() < 0.1 * (logits(own)[0] - wanted).norm()


def test_chunks_come_as_they_are_made_and_add_up_to_the_reply(either):
    words, codebooks = "Grüße, 世界 🙂 and more", either.codec_identity.codebooks
    text, _ = scripted(TinyBackbone().reply_ids(words))
    sound, steps = scripted([*(speech(60, 0, codebooks) % 16).tolist(), 16])
    stream = either.conversation(ReplyOptions(text_sampling=text, speech_sampling=sound)).stream(said("hello"))
    *chunks, (reply, _) = [(chunk, len(steps)) for chunk in stream]
    assert "".join(chunk.text for chunk, _ in chunks if isinstance(chunk, TextChunk)) == reply.text == words
    sounds = [(chunk.audio.samples, made) for chunk, made in chunks if isinstance(chunk, AudioChunk)]
    assert torch.equal(torch.cat([samples for samples, _ in sounds]), either.audio(reply).samples)
    assert chunks[0] == (TextChunk("G", "joint"), 0) and sounds[0][1] <= 9 * codebooks and reply.stop_reason == "end"
    assert torch.is_grad_enabled()


def test_a_seed_repeats_a_reply_and_the_speechs_sampling_leaves_primes_text_alone():
    model, warm = MODELS["prime"](None), replace(SHORT, text_sampling=Sampling(1), speech_sampling=Sampling(3))
    usual, again, reseeded, greedy = (
        plain(model.conversation(options).reply("hello"))
        for options in (warm, warm, replace(warm, seed=5), replace(warm, speech_sampling=Sampling(0)))
    )
    assert usual == again and usual[1] != reseeded[1] and usual[2] != reseeded[2]
    assert usual[1] == greedy[1] and usual[2] != greedy[2]


def test_after_an_interruption_prime_goes_on_as_if_the_reply_had_ended_there():
    model = MODELS["prime"](None)

    def second_reply(first_words, interrupt):
        text, logits = scripted([*model.backbone.chat.plain_ids(first_words), *[256] * (2 - interrupt)])
        talk = model.conversation(replace(SHORT, text_sampling=text))
        list(
            islice((chunk for chunk in talk.stream("hello") if isinstance(chunk, TextChunk)), 3 if interrupt else None)
        )
        return plain(talk.reply("and?")), logits[-1]

    (one, logits), (other, wanted) = second_reply("abc", True), second_reply("abc", False)
    assert one == other and torch.allclose(logits, wanted, atol=1e-4)


@pytest.mark.parametrize("method", ["prime", "drvoice"])
def test_a_conversation_ends_where_longrope_would_change_its_frequencies(tmp_path, method):
    backbone = saved_backbone(tmp_path, "phi3", **long_rope(switch=96))
    model = (
        prime_model(build_prime(backbone=backbone))
        if method == "prime"
        else drvoice_model(build_drvoice("T2M", llm=backbone))
    )
    talk = model.conversation(replace(SHORT, max_seconds=0.2))
    talk.reply("hello")
    with pytest.raises(ContextFull, match="96 positions"):
        for _ in range(6):
            talk.reply("and then?")


def test_an_interrupted_stream_cannot_be_taken_up_again(either):
    talk = either.conversation(replace(SHORT, text_sampling=scripted([70] * 99)[0]))
    stream = talk.stream(said("hello"))
    next(stream)
    assert len(talk.reply(said("again")).text) == 9
    with pytest.raises(VoicegraftError, match="later turn"):
        list(stream)


def test_a_refused_turn_leaves_the_conversation_as_it_was(either):
    talk, untroubled = either.conversation(SHORT), either.conversation(SHORT)
    assert plain(talk.reply(said("one"))) == plain(untroubled.reply(said("one")))
    with pytest.raises(ContextFull, match="outgrown the model's 8192 positions; start a new one"):
        talk.stream("x" * 8180)
    for bad in ("", Audio(torch.zeros(0), 16000), Audio(torch.zeros(2, 99), 16000), Audio(torch.ones(99) / 0, 16000)):
        with pytest.raises(UnusableSample):
            talk.reply(bad)
    assert plain(talk.reply(said("two"))) == plain(untroubled.reply(said("two")))


def test_text_that_loops_is_stopped(either):
    options = ReplyOptions(text_sampling=scripted([70, 71, 72] * 200)[0], max_seconds=0.2)
    reply = either.conversation(options).reply(said("hello"))
    assert (reply.stop_reason, len(reply.text_ids), reply.text_is_whole) == ("repetition", 96, False)


def traced(function):
    """As a CUDA graph does, it repeats the operators of one call on the same memory, and none of its Python."""
    with torch.inference_mode():
        return make_fx(function)()


@pytest.mark.parametrize("name", ["prime without the reset", "drvoice in a chain"])
def test_recorded_steps_give_the_plain_replies_to_conversations_that_take_turns(name, monkeypatch):
    monkeypatch.setattr(self_check, "refused", {})
    eager, recorded, recordings = MODELS[name](None), MODELS[name](None), []
    recorded.capture = lambda function: recordings.append(traced(function)) or recordings[-1]

    def replies(model):
        talks = [model.conversation(SHORT) for _ in range(2)]
        prompts = ["a", "bb", "c" * 230, "d", "e", "f"]  # the first conversation outgrows its cache on the way
        return [plain(talks[n % 2].reply(Turn("user", words, clip=said("x").clip))) for n, words in enumerate(prompts)]

    assert replies(recorded) == replies(eager)
    assert len(recordings) == 3 and not self_check.refused


def test_a_recording_that_fails_its_check_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "refused", {})
    eager, stale = MODELS["prime"](None), MODELS["prime"](None)
    stale.capture = lambda function: repeat(function()).__next__
    assert plain(stale.conversation(SHORT).reply("hello")) == plain(eager.conversation(SHORT).reply("hello"))
    assert "Not using CUDA graphs for the backbone" in capsys.readouterr().err and len(self_check.refused) == 2


@pytest.mark.parametrize("name", ["prime", "drvoice"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_a_model_that_is_placed_for_decoding_computes_the_same(name, dtype, tolerance):
    def logits(model):
        sound, shown = scripted(range(1, 16))
        options = ReplyOptions(text_sampling=scripted([70, 256])[0], speech_sampling=sound, max_seconds=0.15)
        model.conversation(options).reply(said("hello"))
        return torch.cat(shown)

    placed = MODELS[name](None)
    placed.place(torch.device("cpu"), dtype)
    wanted = logits(MODELS[name](None))
    assert (logits(placed) - wanted).norm() < tolerance * wanted.norm()
    linears = (each for each in getattr(placed, "backbone", TinyBackbone()).model.modules() if type(each) is Linear)
    assert not any("forward" in vars(each) for each in linears)
    assert all(buffer.dtype == torch.float32 for buffer in placed.network.buffers())

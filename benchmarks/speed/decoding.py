"""One stream of PRIME-Speech: a reply of 10 s to a prompt as long."""

import copy
import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from speed import measuring, workload
from speed.plain_prime import PlainPrime
from speed.training import Bench
from voicegraft.generation import ReplyOptions, Sampling
from voicegraft.generation.scheduler import run_together
from voicegraft.kernels.stepper import cuda_graph
from voicegraft.lightning_modules import PrimeSpeech
from voicegraft.methods.prime_speech.decoding import PrimeSpeechModel

SECONDS = 10
FIRST_TOKENS = 25
TEXT_TOKENS = workload.TEXT_TOKENS_A_SECOND * SECONDS
SPEECH_TOKENS = round(workload.CODEC.token_rate * SECONDS)
PROMPT = workload.words(SECONDS, random.Random(0))


def _speaking(module: PrimeSpeech) -> PrimeSpeechModel:
    card = replace(module.new_card(), block_sizes=(workload.K, 1))
    model = module.speech_model(card, copy.deepcopy(module.network).eval())
    model.place(module.device, module.network.text_ended.dtype)
    model.capture = cuda_graph if module.device.type == "cuda" else None
    return model


def _options(k: int) -> ReplyOptions:
    """Speech is sampled as the recipes do it, which costs more than greedy. A random network would loop."""
    return ReplyOptions(k, speech_sampling=Sampling(0.8, top_k=25), max_text_tokens=TEXT_TOKENS, max_seconds=SECONDS)


def _reply(model: PrimeSpeechModel, k: int) -> None:
    reply = model.conversation(_options(k)).reply(PROMPT)
    if (len(reply.text_ids), len(reply.speech_tokens)) != (TEXT_TOKENS, SPEECH_TOKENS):
        raise SystemExit(f"The random network's reply ended early ({reply.stop_reason}), so its time would mislead.")


def _first_tokens(model: PrimeSpeechModel) -> None:
    draft, decoding = model.conversation(_options(workload.K)).begin(PROMPT)
    next(True for _ in run_together([decoding]) if len(draft.speech.tokens) >= FIRST_TOKENS)


def prime(bench: Bench) -> dict[str, Any]:
    module = workload.prime_speech(bench.sizes, bench.device, torch.float32)
    with torch.no_grad():  # so that each block follows from the last, and none is an early end or a loop
        module.network.speech_embedding.weight *= 100
        module.network.mtp_head.output.heads[0].get_parameter("weight")[-1] = 0

    # In fp32: a random network's best tokens lie closer together than bf16 can tell.
    reply = _speaking(module).conversation(replace(_options(workload.K), speech_sampling=Sampling())).reply(PROMPT)
    if (reply.text_ids, reply.speech_tokens.tolist()) != PlainPrime(module).speak(PROMPT, TEXT_TOKENS, SPEECH_TOKENS):
        raise SystemExit("Our greedy tokens are not the plain path's.")
    for weight in module.backbone.model.parameters():
        weight.data = weight.data.to(bench.dtype)
    module.network.to(bench.dtype)
    model = _speaking(module)

    works = {
        "k4": partial(_reply, model, workload.K),
        "baseline": partial(PlainPrime(module).speak, PROMPT, TEXT_TOKENS, SPEECH_TOKENS),
        "k1": partial(_reply, model, 1),
        "first": partial(_first_tokens, model),
    }
    timers = {name: partial(measuring.seconds, work, bench.device) for name, work in works.items()}
    measuring.alternate(timers, rounds=1)  # to warm up
    times = measuring.alternate(timers, bench.rounds + 2)
    return {
        "prime_decode_speedup": times["baseline"] / times["k4"],
        "mtp_decode_speedup": times["k1"] / times["k4"],
        "speech_tokens_per_second": {name: SPEECH_TOKENS / times[name] for name in ("k4", "k1", "baseline")},
        "first_25_tokens_seconds": times["first"],
    }

"""A tiny module's network as a model that replies, with only those entries of its card that decoding reads."""

from dataclasses import asdict

from voicegraft.methods.drvoice.decoding import DrVoiceModel
from voicegraft.methods.prime_speech.decoding import PrimeSpeechModel


def prime_model(module, block_sizes=(4, 3, 2, 1)):
    card = {"codec": asdict(module.codec), "network": asdict(module.network.config), "tap_layer": 3}
    card |= {"block_sizes": list(block_sizes), "speech_sampling": {}}
    return PrimeSpeechModel(card, module.backbone, module.network)


def drvoice_model(module):
    card = {"codec": asdict(module.codec), "network": asdict(module.network.config), "speech_sampling": {}}
    return DrVoiceModel(card | {"patterns": list(module.pattern_weights)}, module.parts, module.network)

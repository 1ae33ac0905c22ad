"""A tiny module's network as a model that replies."""

from dataclasses import replace


def prime_model(module, block_sizes=(4, 3, 2, 1)):
    return module.speech_model(replace(module.new_card(), block_sizes=block_sizes), module.network)


def drvoice_model(module):
    return module.speech_model(module.new_card(), module.network)

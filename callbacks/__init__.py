"""The methods' callbacks, and those that take care of a run. Each works under a stock Trainer."""

from voicegraft.callbacks.checkpoints import Checkpoints
from voicegraft.callbacks.cka_layer_selection import CKALayerSelection
from voicegraft.callbacks.core_cocktail import CoreCocktail
from voicegraft.callbacks.finite_guard import FiniteGuard
from voicegraft.callbacks.monitor import Monitor
from voicegraft.callbacks.progress_lines import ProgressLines
from voicegraft.callbacks.spoken_samples import SpokenSamples
from voicegraft.callbacks.stage_switch import StageSwitch
from voicegraft.callbacks.stop_control import StopControl
from voicegraft.callbacks.watchdog import Watchdog
from voicegraft.training.schedule import Stage

__all__ = [
    "CKALayerSelection",
    "Checkpoints",
    "CoreCocktail",
    "FiniteGuard",
    "Monitor",
    "ProgressLines",
    "SpokenSamples",
    "Stage",
    "StageSwitch",
    "StopControl",
    "Watchdog",
]

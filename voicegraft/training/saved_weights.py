"""Which weights a checkpoint holds: all but the second names of tied ones, and pretrained ones that never changed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_PRETRAINED = "voicegraft_is_pretrained"


def mark_pretrained(module: nn.Module) -> None:
    """Declares that building the network again gives these weights again. While frozen, they are not saved."""
    for weight in module.parameters():
        setattr(weight, _PRETRAINED, True)


class SavedWeights:
    """Makes a module's `state_dict` leave weights out, and its `load_state_dict` accept that.

    Since these are the module's own hooks, they hold for any strategy, and for a copy that averages its weights.
    """

    def __init__(self, module: nn.Module) -> None:
        first_names = {weight: name for name, weight in module.named_parameters()}
        all_names = module.named_parameters(remove_duplicate=False)
        self.tied = {name: first_names[weight] for name, weight in all_names if name != first_names[weight]}
        self.pretrained = {name for weight, name in first_names.items() if getattr(weight, _PRETRAINED, False)}
        self.left_out = set(self.pretrained)
        self._checksums = {name: _checksum(weight) for weight, name in first_names.items() if name in self.pretrained}
        module.register_state_dict_post_hook(_drop_unsaved)
        module.register_load_state_dict_pre_hook(_fill_in_unsaved)

    def keep(self, names: Iterable[str]) -> None:
        """Saves these weights from now on."""
        self.left_out.difference_update(names)

    def keep_changed(self, module: nn.Module) -> None:
        """Saves from now on each frozen weight that something, such as a callback, has written to."""
        weights = {name: weight for name, weight in module.named_parameters() if name in self.left_out}
        self.keep([name for name, weight in weights.items() if _checksum(weight) != self._checksums[name]])

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedWeights":
        return self  # an averaged copy must save whatever its original does


def _checksum(weight: Any) -> int:
    """Sums the weight's bits as bf16, which is the same on any device and after ZeRO-2 has cast it."""
    if weight.is_meta:
        return 0
    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # FSDP2 holds a share on each rank
    return int(whole.detach().bfloat16().view(torch.int16).sum(dtype=torch.int32))


def _drop_unsaved(module: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    module.saved_weights.keep_changed(module)
    for name in (*module.saved_weights.tied, *module.saved_weights.left_out):
        state.pop(prefix + name, None)


def _fill_in_unsaved(module: Any, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    saved: SavedWeights = module.saved_weights
    saved.keep([name for name in saved.left_out if prefix + name in state])
    for name, weight in module.named_parameters():
        if name in saved.pretrained:
            state.setdefault(prefix + name, weight)
    persistent = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        if name in persistent:  # format version 1 held no buffers
            state.setdefault(prefix + name, buffer)
    for name, first_name in saved.tied.items():
        if prefix + first_name in state:
            state[prefix + name] = state[prefix + first_name]

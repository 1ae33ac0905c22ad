"""Freezing parts of the network by stage."""

from collections.abc import Mapping

from torch import nn

from voicegraft.errors import VoicegraftError
from voicegraft.training.optimizers import part_of
from voicegraft.training.schedule import Stage


class StageFreezer:
    """Keeps each stage's `frozen` parts still, and refuses any other change to what trains.

    DDP and ZeRO-2 fix at their start which weights have gradients. So across ranks a weight that trains in any stage
    gets a gradient in all of them, and its module drops it while the weight is frozen. A lone process saves that work.
    """

    def __init__(self) -> None:
        self._switched_off: list[str] = []  # the weights whose `requires_grad` we cleared
        self._put_in_eval_mode: list[str] = []
        self._expected: list[tuple[str, nn.Parameter, bool]] = []
        self._is_alone = True
        self.frozen_parts: frozenset[str] | None = None
        self.frozen_weights: list[nn.Parameter] = []  # that the optimizer has, and must not update in this stage

    def plan(self, module: nn.Module, stages: Mapping[str, Stage], other_frozen_parts: tuple[str, ...]) -> None:
        """Freezes for good the parts that no stage trains. Call it before the optimizer is made."""
        self._thaw(module)
        parts = {part_of(name) for name, _ in module.named_parameters()} | {*other_frozen_parts}
        trainable = {part_of(name) for name, weight in module.named_parameters() if weight.requires_grad}
        for name, stage in stages.items():
            for setting in ("frozen", "lr_scale"):
                if unknown := {*getattr(stage, setting)} - parts:
                    raise VoicegraftError(
                        f"stages.{name}.{setting} names {min(unknown)!r}; the parts are {', '.join(sorted(parts))}."
                    )
            if trainable <= {*stage.frozen}:
                raise VoicegraftError(f"stages.{name}.frozen leaves nothing to train.")
        self._switch_off(module, frozenset.intersection(*(frozenset(stage.frozen) for stage in stages.values())))

    def start(self, module: nn.Module, is_alone: bool) -> None:
        """Notes what trains, once the strategy has the module."""
        self._is_alone = is_alone
        self._optimized = [(name, weight) for name, weight in module.named_parameters() if weight.requires_grad]
        self._expected = [(name, weight, weight.requires_grad) for name, weight in module.named_parameters()]
        self.frozen_parts = None

    def enter(self, module: nn.Module, stage: Stage) -> None:
        """Makes the stage's parts the frozen ones, with their dropout off."""
        parts = frozenset(stage.frozen)
        if parts == self.frozen_parts:
            return
        self.frozen_parts = parts
        self.frozen_weights = self.weights_of(parts)
        for name in self._put_in_eval_mode:
            module.get_submodule(name).training = True
        self._put_in_eval_mode = [
            name for name, submodule in module.named_modules() if submodule.training and part_of(name) in parts
        ]
        for name in self._put_in_eval_mode:
            module.get_submodule(name).training = False
        if self._is_alone:
            optimized = dict(self._optimized)
            # Only what we switched off comes back on, so a weight that a callback froze stays frozen.
            for name in [name for name in self._switched_off if name in optimized and part_of(name) not in parts]:
                optimized[name].requires_grad_(True)
                self._switched_off.remove(name)
            self._switch_off(module, parts)
            self._expected = [
                (name, weight, part_of(name) not in parts if name in optimized else trains)
                for name, weight, trains in self._expected
            ]

    def weights_of(self, parts: frozenset[str]) -> list[nn.Parameter]:
        return [weight for name, weight in self._optimized if part_of(name) in parts]

    def require_unchanged(self) -> None:
        """Refuses a callback's change to `requires_grad`, which the optimizer or the other ranks would not follow."""
        for name, weight, trains in self._expected:
            if weight.requires_grad != trains and (weight.requires_grad or not self._is_alone):
                part = part_of(name)
                raise VoicegraftError(
                    f"{name} was {'unfrozen' if weight.requires_grad else 'frozen'} during training, which cannot "
                    f"take effect. Set stages.NAME.frozen to [{part}] in the stages in which it should not train, and "
                    "leave it out of model.frozen."
                )

    def _switch_off(self, module: nn.Module, parts: frozenset[str]) -> None:
        for name, weight in module.named_parameters():
            if weight.requires_grad and part_of(name) in parts:
                weight.requires_grad_(False)
                self._switched_off.append(name)

    def _thaw(self, module: nn.Module) -> None:
        """Undoes what an earlier `fit` of the same module left."""
        while self._switched_off:
            module.get_parameter(self._switched_off.pop()).requires_grad_(True)

    def __deepcopy__(self, memo: dict[int, object]) -> "StageFreezer":
        return StageFreezer()  # an averaged copy of the module never trains

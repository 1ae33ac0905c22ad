"""From the sources' weights and the stages' lengths to how often each source is drawn, and for how many steps."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from voicegraft.datamodules.batch import StepContents
from voicegraft.datamodules.lanes import Lane, StreamPlan
from voicegraft.datamodules.survey import Survey, survey
from voicegraft.errors import VoicegraftError
from voicegraft.training.ranks import Ranks
from voicegraft.training.schedule import Schedule, Stage

ROWS_TO_ESTIMATE_A_PASS = 64
MOST_LANES_TO_ESTIMATE_A_PASS = 8


def require_valid_weights(
    weights: Mapping[str, float], stages: Mapping[str, Stage], retired: Collection[str] = ()
) -> None:
    for name, stage in stages.items():
        if unknown := stage.weights.keys() - weights.keys() - set(retired):
            raise VoicegraftError(f"stages.{name}.weights names {min(unknown)!r}; the sources are {list(weights)}.")
        if not any(weights_in(stage, weights).values()):
            raise VoicegraftError(f"In stages.{name}, every source's weight is 0.")


def weights_in(stage: Stage, weights: Mapping[str, float]) -> dict[str, float]:
    return {source: stage.weights.get(source, weight) for source, weight in weights.items()}


class Mix:
    """Resolves what depends on the data itself. Rank 0 measures it, once for a run, and checkpoints keep it.

    Weights and passes count only the usable samples: those that no transform, layout or row budget drops.
    """

    def __init__(
        self,
        unweighted: StreamPlan,
        *,
        stage_names: list[str],
        weights: dict[str, float],
        transforms: list[Any],
        rows_per_step: int,
        ranks: Ranks,
        saved: dict[str, Any],
    ) -> None:
        self._unweighted = unweighted
        self._stage_names = stage_names
        self._weights = weights
        self._transforms = "".join(f" {transform}" for transform in transforms)  # others need a new survey
        self._rows_per_step = rows_per_step
        self._ranks = ranks
        self._surveys = {key: Survey(**fields) for key, fields in saved.get("surveys", {}).items()}
        self._resolved_passes = dict(saved.get("resolved_passes", {}))  # by stage: its passes, and their steps

    def state_dict(self) -> dict[str, Any]:
        surveys = {key: asdict(each) for key, each in self._surveys.items()}
        return {"surveys": surveys, "resolved_passes": self._resolved_passes}

    @cached_property
    def surveys(self) -> list[dict[str, Survey]]:
        """For each stage, the survey of each source that it draws from."""
        plan = self._unweighted
        found = []
        for number, stage in enumerate(plan.stages):
            drawn = [name for name, weight in weights_in(stage, self._weights).items() if weight]
            keys = {name: f"{name} {stage.block_size_weights}{self._transforms}" for name in drawn}
            for name, key in keys.items():
                if key not in self._surveys:
                    self._surveys[key] = self._ranks.from_first(lambda: survey(plan, name, number))  # noqa: B023
                if not (measured := self._surveys[key]).usable_seconds:
                    raise VoicegraftError(f"Source {name!r} gives no usable sample: {measured.commonest_reason}.")
            found.append({name: self._surveys[key] for name, key in keys.items()})
        return found

    @cached_property
    def plan(self) -> StreamPlan:
        """The stream's plan. A weight is a share of hours, so a source of short samples is drawn more often."""
        plan = self._unweighted
        draw_weights = []
        for stage, surveys in zip(plan.stages, self.surveys, strict=True):
            draws = dict.fromkeys(sorted(plan.sources), 0.0)
            for name, found in surveys.items():
                draws[name] = weights_in(stage, self._weights)[name] / found.seconds_per_draw(plan.sources[name])
            draw_weights.append(draws)
        return replace(plan, draw_weights=draw_weights)

    @cached_property
    def schedule(self) -> Schedule:
        stages = self.plan.stages
        lengths = [stage.steps or self._steps_for_passes(number) for number, stage in enumerate(stages)]
        return Schedule(self._stage_names, stages, lengths)

    def dropped_shares(self) -> dict[str, Survey]:
        """Returns, for each source that drops any samples, the survey of the stage in which it drops most."""
        pairs = (pair for surveys in self.surveys for pair in surveys.items() if pair[1].usable_dialogues < 1)
        return dict(sorted(pairs, key=lambda pair: -pair[1].usable_dialogues))

    def dialogues_per_step(self, stage: int) -> float:
        """Returns the mean that some rows hold, times the rows of a step."""
        lanes = min(self.plan.lanes, MOST_LANES_TO_ESTIMATE_A_PASS)
        parts = [Lane(self.plan, lane).rows(ROWS_TO_ESTIMATE_A_PASS // lanes, stage)[1] for lane in range(lanes)]
        contents = sum(parts, StepContents())
        return contents.dialogues / contents.rows * self._rows_per_step

    def usable_dialogues(self, stage: int) -> dict[str, float]:
        sources = self.plan.sources
        return {name: sources[name].dialogues * found.usable_dialogues for name, found in self.surveys[stage].items()}

    def _steps_for_passes(self, stage: int) -> int:
        name = self._stage_names[stage]
        passes = self.plan.stages[stage].passes or 0
        if self._resolved_passes.get(name, [None])[0] != passes:
            dialogues = passes * sum(self.usable_dialogues(stage).values())
            steps = self._ranks.from_first(lambda: math.ceil(dialogues / self.dialogues_per_step(stage)))
            self._resolved_passes[name] = [passes, steps]
        return self._resolved_passes[name][1]

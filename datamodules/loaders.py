"""From lanes to one rank's micro-batches. Ranks agree before each step, so none can run out of data alone."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from voicegraft.datamodules.batch import Batch, Cursor, Cursors, Stamp, StepContents
from voicegraft.datamodules.lanes import Lane, StreamPlan, ValidationLane, share_of
from voicegraft.datamodules.packing import Row
from voicegraft.datamodules.workers import Worker
from voicegraft.errors import VoicegraftError, portable
from voicegraft.training.ranks import Ranks
from voicegraft.training.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class LaneStep:
    """Holds the rows that one rank takes from a lane in one step, and the lane's cursor after that step."""

    lane: int
    rows: list[Row]
    contents: StepContents
    cursor: Cursor

    @classmethod
    def failed(cls, lane: int, error: VoicegraftError) -> "LaneStep":
        """Carries a failure as data, so that every rank hears of it at the same step."""
        return cls(lane=lane, rows=[], contents=StepContents(failures=[portable(error)]), cursor={})


def _advance(lane: Lane, count: int, stage: int, taken: slice = slice(0, None)) -> LaneStep:
    """Makes a lane's next rows, and keeps some. Of the ranks that share a lane, the first counts all its contents."""
    try:
        rows, contents = lane.rows(count, stage)
        for row in rows[taken]:
            lane.plan.layout.preload(row)
    except VoicegraftError as error:
        return LaneStep.failed(lane.number, error)
    counted = StepContents() if taken.start else contents
    return LaneStep(lane=lane.number, rows=rows[taken], contents=counted, cursor=lane.cursor())


@dataclass(kw_only=True)
class RankStream:
    """Makes one rank's rows for a range of steps. It talks to no other rank.

    A step's rows are those of lane 0, then those of lane 1, and so on. A lane whose rows fall to several ranks runs on
    each of them.
    """

    plan: StreamPlan
    schedule: Schedule
    rows: range  # this rank's, among those of a step
    rows_per_lane: int
    cursors: Cursors
    step_range: range
    restart_every: int = 0  # steps after which the stream begins again, to overfit them

    @property
    def lanes(self) -> range:
        return range(self.rows[0] // self.rows_per_lane, self.rows[-1] // self.rows_per_lane + 1)

    def steps(self, workers: int = 0) -> Generator[list[LaneStep], None, None]:
        """Yields each step's lanes. Closing the generator ends its workers."""
        count = min(workers, len(self.lanes))
        if not count:
            yield from self._run(self.lanes)
            return
        with ExitStack() as running:
            processes = [Worker(partial(self._run, self.lanes[number::count])) for number in range(count)]
            for process in processes:
                running.callback(process.close)
            for _ in self.step_range:
                try:
                    lane_steps = [lane_step for process in processes for lane_step in process.take()]
                except VoicegraftError as error:
                    lane_steps = [LaneStep.failed(self.lanes[0], error)]
                yield sorted(lane_steps, key=lambda lane_step: lane_step.lane)

    def _run(self, numbers: Sequence[int]) -> Iterator[list[LaneStep]]:
        lanes = [Lane(self.plan, number, self.cursors.get(number)) for number in numbers]
        for step in self.step_range:
            if self.restart_every and step % self.restart_every == 0:
                lanes = [Lane(self.plan, number) for number in numbers]
            lane_steps: list[LaneStep] = []
            for lane in lanes:
                first = lane.number * self.rows_per_lane
                taken = slice(max(self.rows.start - first, 0), self.rows.stop - first)
                lane_steps.append(_advance(lane, self.rows_per_lane, self.schedule.index_at(step), taken))
                if lane_steps[-1].contents.failures:
                    yield lane_steps
                    return
            yield lane_steps


@dataclass(kw_only=True)
class TrainingLoader:
    """Cuts each step's rows into stamped micro-batches. All ranks run as many, so one with fewer rows may idle."""

    stream: RankStream
    ranks: Ranks
    workers: int
    accumulation: int
    review: Callable[[StepContents], None]  # sees each whole step before it is trained on, and may raise
    _open_streams: ExitStack = field(default_factory=ExitStack, init=False)

    def __len__(self) -> int:
        """Counts from the start of the run, as Lightning does when it continues one."""
        return self.stream.step_range.stop * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        steps = self.stream.steps(self.workers)
        self._open_streams.callback(steps.close)
        for step in self.stream.step_range:
            started = time.perf_counter()
            lane_steps = next(steps)
            own = sum((each.contents for each in lane_steps), StepContents(waited=time.perf_counter() - started))
            contents = sum(self.ranks.gather(own), StepContents())
            self.review(contents)
            rows = [row for each in lane_steps for row in each.rows]
            cursors = {each.lane: each.cursor for each in lane_steps}
            for number in range(self.accumulation):
                part = share_of(len(rows), number, self.accumulation)
                stamp = Stamp(
                    step=step,
                    first_row=self.stream.rows.start + part.start,
                    opens_step=number == 0,
                    closes_step=number == self.accumulation - 1,
                    contents=contents,
                    cursors=cursors,
                )
                yield replace(self.stream.plan.layout.collate(rows[part.start : part.stop]), stamp=stamp)

    def close(self) -> None:
        """Ends the workers."""
        self._open_streams.close()

    # These two tell Lightning that the loader resumes. The DataModule saves its place, for all ranks.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(kw_only=True)
class ValidationLoader:
    """Gives every sample once, in rows that do not depend on the ranks. A rank that is done runs empty batches."""

    current_plan: Callable[[], StreamPlan]  # of the stage that is being validated
    ranks: Ranks
    rows_per_batch: int
    review: Callable[[StepContents], None]
    report: Callable[[StepContents], None]  # sees the sum of a whole validation

    def __iter__(self) -> Iterator[Batch]:
        plan = self.current_plan()
        lane_steps = self._lane_steps(plan)
        total = StepContents()
        while True:
            taken = list(islice(lane_steps, self.rows_per_batch))
            everywhere = self.ranks.gather((len(taken), sum((each.contents for each in taken), StepContents())))
            contents = sum((part for _, part in everywhere), StepContents())
            self.review(contents)
            total += contents
            if not any(count for count, _ in everywhere):
                return self.report(total)
            yield plan.layout.collate([row for each in taken for row in each.rows])

    def _lane_steps(self, plan: StreamPlan) -> Iterator[LaneStep]:
        for number in share_of(plan.lanes, self.ranks.rank, self.ranks.size):
            lane = ValidationLane(plan, number)
            while True:
                lane_step = _advance(lane, 1, stage=0)
                yield lane_step
                if not lane_step.rows or not lane_step.cursor["held"]:
                    break

"""From lanes to one rank's micro-batches. Ranks agree before each step, so none can run out of data alone."""

import multiprocessing
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from voicegraft.datamodules.batch import Batch, Stamp, StepContents
from voicegraft.datamodules.lanes import Lane, StreamPlan, ValidationLane
from voicegraft.datamodules.packing import Row
from voicegraft.errors import VoicegraftError
from voicegraft.training.ranks import Ranks
from voicegraft.training.schedule import Schedule

Cursors = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class LaneStep:
    lane: int
    rows: list[Row]
    contents: StepContents
    cursor: dict[str, Any]


def lanes_of(ranks: Ranks, lanes: int) -> range:
    return range(lanes * ranks.rank // ranks.size, lanes * (ranks.rank + 1) // ranks.size)


def _advance(lane: Lane, count: int, stage: int) -> LaneStep:
    """A failure travels as data, so that every rank hears of it at the same step."""
    try:
        rows, contents = lane.rows(count, stage)
        for row in rows:
            lane.plan.layout.preload(row)
    except VoicegraftError as error:
        rows, contents = [], StepContents(failures=[str(error)])
    return LaneStep(lane.number, rows, contents, lane.cursor())


@dataclass
class RankStream(IterableDataset[bytes]):
    """One rank's rows for a range of steps. It talks to no other rank."""

    plan: StreamPlan
    schedule: Schedule
    lanes: Sequence[int]
    rows_per_lane: int
    cursors: Cursors
    step_range: range

    def steps(self, workers: int = 0) -> Iterator[list[LaneStep]]:
        workers = min(workers, len(self.lanes))
        if not workers:
            yield from self._run(self.lanes)
            return
        # Forked, since the layout refers to the frozen model, which a fresh process would have to copy.
        options: dict[str, Any] = {"multiprocessing_context": "fork", "worker_init_fn": _leave_signals_to_the_rank}
        parts = iter(DataLoader(self, batch_size=None, num_workers=workers, **options))
        for _ in self.step_range:
            lane_steps = [lane_step for part in islice(parts, workers) for lane_step in pickle.loads(part)]
            yield sorted(lane_steps, key=lambda lane_step: lane_step.lane)

    def __iter__(self) -> Iterator[bytes]:
        worker = get_worker_info()
        assert worker
        # One message a step: the loader would otherwise pass each small tensor through a file of its own.
        return map(pickle.dumps, self._run(self.lanes[worker.id :: worker.num_workers]))

    def _run(self, numbers: Sequence[int]) -> Iterator[list[LaneStep]]:
        lanes = [Lane(self.plan, number, self.cursors.get(number)) for number in numbers]
        for step in self.step_range:
            lane_steps: list[LaneStep] = []
            for lane in lanes:
                lane_steps.append(_advance(lane, self.rows_per_lane, self.schedule.index_at(step)))
                if lane_steps[-1].contents.failures:
                    yield lane_steps
                    return
            yield lane_steps


def _leave_signals_to_the_rank(worker: int) -> None:
    # Schedulers signal every process of a job, and the rank needs its workers until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def end_workers() -> None:
    """Python would end its daemons at exit with the signal that workers ignore, and then wait for them."""
    for process in multiprocessing.active_children():
        if process.daemon:
            process.kill()


@dataclass
class TrainingLoader:
    stream: RankStream
    ranks: Ranks
    workers: int
    accumulation: int
    review: Callable[[StepContents], None]

    def __len__(self) -> int:
        return len(self.stream.step_range) * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        steps = self.stream.steps(self.workers)
        for step in self.stream.step_range:
            started = time.perf_counter()
            lane_steps = next(steps)
            own = sum((each.contents for each in lane_steps), StepContents(waited=time.perf_counter() - started))
            contents = sum(self.ranks.gather(own), StepContents())
            self.review(contents)
            rows = [row for each in lane_steps for row in each.rows]
            cursors = {each.lane: each.cursor for each in lane_steps}
            size = len(rows) // self.accumulation
            for first in range(0, len(rows), size):
                opens, closes = first == 0, first + size == len(rows)
                stamp = Stamp(step, self.ranks.rank * len(rows) + first, opens, closes, contents, cursors)
                yield replace(self.stream.plan.layout.collate(rows[first : first + size]), stamp=stamp)


@dataclass
class ValidationLoader:
    """Every sample once, in rows that do not depend on the ranks. A rank that is done runs empty batches."""

    plan: StreamPlan
    ranks: Ranks
    rows_per_batch: int
    current_stage: Callable[[], int]
    review: Callable[[StepContents], None]

    def __iter__(self) -> Iterator[Batch]:
        lane_steps = self._lane_steps()
        while True:
            taken = list(islice(lane_steps, self.rows_per_batch))
            everywhere = self.ranks.gather((len(taken), sum((each.contents for each in taken), StepContents())))
            self.review(sum((contents for _, contents in everywhere), StepContents()))
            if not any(count for count, _ in everywhere):
                return
            yield self.plan.layout.collate([row for each in taken for row in each.rows])

    def _lane_steps(self) -> Iterator[LaneStep]:
        for number in lanes_of(self.ranks, self.plan.lanes):
            lane = ValidationLane(self.plan, number)
            while True:
                lane_step = _advance(lane, 1, self.current_stage())
                yield lane_step
                if not lane_step.rows or not lane_step.cursor["held"]:
                    break

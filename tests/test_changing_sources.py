"""Sources that are added to a run, or retired, when it continues."""

import json
import random
from collections import Counter

import pytest

from tests.support import corpus, refusal
from tests.support.cluster import Run
from tests.support.stock import Parts
from tests.support.streams import examples, lane_steps, planned
from voicegraft.datamodules import Source


@pytest.mark.parametrize("seed", range(6))
def test_as_sources_come_and_go_each_pass_still_covers_each_sample_once(tmp_path, seed):
    rng = random.Random(seed)
    sources = {name: Source(corpus(tmp_path / name, rng.choice([40, 90]), 30)) for name in "abc"}
    seen = Counter()
    cursors = None
    for job, names in enumerate([*(rng.sample("abc", rng.randint(1, 2)) for _ in range(5)), "abc"]):
        data = planned({name: sources[name] for name in names}, seed=seed, rows_per_step=4)
        for step in lane_steps(data, range(40 if job == 5 else 2), rng.choice([1, 2, 4]), cursors=cursors):
            assert {example.ref.source for example in examples(step)} <= set(names)
            seen.update((example.ref.source, example.ref.pass_number, example.id) for example in examples(step))
        cursors = {lane.lane: json.loads(json.dumps(lane.cursor)) for lane in step}
    assert set(seen.values()) == {1}
    for name, shards in data.train_shards.items():
        assert {key[2] for key in seen if key[:2] == (name, 0)} == {each.id for each in shards}


class Jobs:
    """Continues one run of two stages of three steps, with other sources each time."""

    def __init__(self, folder, shards):
        self.run = Run(folder / "run", [])
        self.base = [option for option in Parts("drvoice", shards).options() if not option.startswith("--data.train")]
        self.places = {name: corpus(folder / name, 200) for name in ("old", "kept", "new")}

    def options(self, names, *more):
        names = names if isinstance(names, dict) else {name: name for name in names}
        table = json.dumps({name: {"shards": self.places[place]} for name, place in names.items()})
        return [*self.base, f"--data.train={table}", *more]

    def ids(self, steps):
        return [name for step in steps for row in self.run.ids()[step].values() for name in row]


@pytest.fixture
def jobs(tmp_path, shards):
    return Jobs(tmp_path, shards)


def sources_of(ids):
    return {name.rstrip("0123456789") for name in ids}


def test_a_source_is_added_retired_and_brought_back(jobs):
    only_old = "--stages.learn.weights={old: 2, kept: 0}"
    jobs.run.fit(*jobs.options(["old", "kept"], only_old, "--trainer.max_steps=4"))
    options = jobs.options(["kept", "new"], "--stages.learn.weights={kept: 0}", "--stages.refine.steps=8")
    log = jobs.run.fit(*options, "--trainer.max_steps=7", ranks=2, strategy="ddp").log
    assert "data.train (was ['old', 'kept'], now ['kept', 'new'])" in log
    assert sources_of(jobs.ids(range(4, 7))) == {"kept", "new"}
    assert "shards of 'old'" in refusal(*jobs.run.arguments(*jobs.options({"kept": "kept", "old": "new"}, only_old)))
    jobs.run.fit(*jobs.options(["old", "kept", "new"], only_old, "--stages.refine.steps=8"))
    assert "old" in sources_of(jobs.ids(range(7, 11)))
    assert set(Counter(jobs.ids(range(11))).values()) == {1}


def test_a_lone_source_keeps_its_place_under_the_name_train(jobs):
    jobs.run.fit(*jobs.base, f"--data.train={jobs.places['old']}", "--trainer.max_steps=2")
    assert "'train' is now named 'old'" in refusal(*jobs.run.arguments(*jobs.options(["old", "new"])))
    assert "none of the run's sources" in refusal(*jobs.run.arguments(*jobs.options(["new"])))
    jobs.run.fit(*jobs.options({"train": "old", "new": "new"}))
    assert sources_of(jobs.ids(range(2, 6))) == {"old", "new"}
    assert set(Counter(jobs.ids(range(6))).values()) == {1}
    assert "no step left" in refusal(*jobs.run.arguments(*jobs.options({"train": "old"})))


def test_an_added_source_that_is_mostly_unusable_is_refused(jobs, tmp_path):
    jobs.run.fit(*jobs.options(["old"], "--trainer.max_steps=2"))
    jobs.places["long"] = corpus(tmp_path / "long", 50, frames=(100, 400))
    assert "Source 'long' drops about" in refusal(
        *jobs.run.arguments(*jobs.options(["old", "long"], "--data.max_dropped=0.2"))
    )

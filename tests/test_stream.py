"""Properties of the data stream, over seeded random corpora and settings."""

import itertools
import json
import os
import random
from collections import Counter

import pytest

from tests.support import ToneCodec, corpus, exchange, speech
from tests.support.streams import examples, lane_steps, outline, planned
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_reader import ShardReader
from voicegraft.corpus.shard_writer import write_shards
from voicegraft.datamodules import Source
from voicegraft.datamodules.batch import StepContents
from voicegraft.datamodules.lanes import ValidationLane
from voicegraft.datamodules.packing import row_size
from voicegraft.errors import VoicegraftError
from voicegraft.training.schedule import Schedule, Stage

STAGES = {"one": Stage(steps=7), "two": Stage(steps=99, block_sizes={4: 3, 2: 1}, weights={"a": 0.2})}


def random_data(folder, seed, **options):
    rng = random.Random(seed)
    sources = {
        name: Source(corpus(folder / name, rng.choice([1, 3, 17, 90]), rng.choice([1, 7, 100])), rng.uniform(0.5, 2))
        for name in "ab"
    }
    drawn = {"rows_per_step": 8, "lanes": rng.choice([4, 8]), "shuffle_block": rng.choice([1, 5, 64])}
    return planned(sources, STAGES, seed, **drawn | {"pack_buffer": rng.choice([1, 6])} | options)


@pytest.mark.parametrize("seed", range(8))
def test_any_number_of_resumes_on_any_ranks_gives_the_same_rows(tmp_path, seed):
    data, rng = random_data(tmp_path, seed), random.Random(seed)
    unbroken = [outline(step) for step in lane_steps(data, range(16))]
    cursors, resumed = None, []
    for stop in sorted({7, 16, *rng.sample(range(1, 16), 4)}):
        for step in lane_steps(data, range(len(resumed), stop), rng.randint(1, 8), cursors=cursors):
            resumed.append(outline(step))
        cursors = {lane.lane: json.loads(json.dumps(lane.cursor)) for lane in step}
    assert resumed == unbroken


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usually("0", "1", "2")
def test_each_pass_covers_each_sample_once(tmp_path, seed):
    data = random_data(tmp_path, seed)
    seen = Counter(
        (e.ref.source, e.ref.pass_number, e.id) for step in lane_steps(data, range(60)) for e in examples(step)
    )
    assert set(seen.values()) == {1}
    for name, shards in data.train_shards.items():
        for number in range(2):
            assert {key[2] for key in seen if key[:2] == (name, number)} == {each.id for each in shards}


@pytest.mark.parametrize("ranks", [24, 56, 64, 128])
def test_many_ranks_give_the_rows_counts_and_cursors_of_one(tmp_path, ranks):
    data = random_data(tmp_path, 5, rows_per_step=128, lanes=None)
    for one, many in zip(*(lane_steps(data, range(5, 9), count) for count in (1, ranks)), strict=True):
        assert len(outline(one)) == 128 and outline(many) == outline(one)
        assert {lane.lane: lane.cursor for lane in many} == {lane.lane: lane.cursor for lane in one}
        totals = [sum((lane.contents for lane in step), StepContents()) for step in (one, many)]
        assert totals[0] == totals[1]


def test_workers_change_nothing(tmp_path):
    data = random_data(tmp_path, 1, lanes=4)
    streams = [[outline(step) for step in lane_steps(data, range(12), workers=workers)] for workers in (0, 3, 9)]
    assert streams[0] == streams[1] == streams[2]


def test_shuffling_crosses_shards_and_changes_with_pass_and_seed(tmp_path):
    folder = corpus(tmp_path / "d", 300, 60)

    def order(seed, number):
        data = planned(folder, seed=seed, rows_per_step=1, pack_buffer=1, shuffle_block=16)
        return [int(e.id[1:]) for s in lane_steps(data, range(150)) for e in examples(s) if e.ref.pass_number == number]

    first = order(0, 0)
    assert sorted(first) == list(range(300)) and first != order(0, 1) and first != order(1, 0)
    assert [n // 60 for n in first] != sorted(n // 60 for n in first)
    assert sum(abs(a - b) == 1 for a, b in itertools.pairwise(first)) < 60


def test_weights_are_shares_of_hours_and_change_at_exactly_the_stage(tmp_path):
    sources = {
        "long": Source(corpus(tmp_path / "long", 50, frames=(60, 100)), 3),
        "short": Source(corpus(tmp_path / "short", 400)),
    }
    stages = {"one": Stage(steps=150), "two": Stage(steps=5, weights={"long": 0}, block_sizes={4: 1})}
    steps = list(lane_steps(planned(sources, stages), range(155), workers=2))
    seconds = sum((lane.contents.seconds for step in steps[:150] for lane in step), Counter())
    assert seconds["long"] / seconds.total() == pytest.approx(0.75, abs=0.03)
    assert {each.encoding.content for each in examples(steps[149])} == {1}
    assert {(each.ref.source, each.encoding.content) for each in examples(steps[150])} == {("short", 4)}


@pytest.mark.parametrize(("block_sizes", "budget"), [({1: 1}, (2048, 4096)), ({4: 8, 2: 1, 1: 1}, (2048, 2048))])
def test_packing_fills_95_percent_on_libriheavy_like_lengths(tmp_path, block_sizes, budget):
    rng = random.Random(0)
    seconds = [min(30, max(2, rng.gauss(15, 6))) for _ in range(500)]
    made = (
        Dialogue(str(n), exchange(*["x" * round(12 * s)] * 2, speech(round(25 * s)))) for n, s in enumerate(seconds)
    )
    write_shards(made, tmp_path, ToneCodec().identity)
    options = {"row_positions": budget[0], "row_audio_steps": budget[1], "pack_buffer": 32, "rows_per_step": 2}
    data = planned(str(tmp_path), {"only": Stage(steps=99, block_sizes=block_sizes)}, **options)
    rows = [row for step in lane_steps(data, range(60)) for lane in step for row in lane.rows]
    fills = [max(used / limit for used, limit in zip(row_size(row), budget, strict=True)) for row in rows]
    assert max(fills) <= 1 and sum(fills) / len(fills) >= 0.95
    assert max(len(dialogue) for row in rows for dialogue in row) == data.turns_per_dialogue


def test_a_late_resume_reads_only_nearby_blocks_and_leaves_no_file_open(tmp_path, monkeypatch):
    data = planned(corpus(tmp_path / "d", 2000, 20), rows_per_step=2, shuffle_block=8)
    *_, last = lane_steps(data, range(150))
    read, counts, files = ShardReader.read, [], len(os.listdir("/dev/fd"))
    monkeypatch.setattr(ShardReader, "read", lambda self, a, b: counts.append(b - a) or read(self, a, b))
    stream = lane_steps(data, range(150, 300), cursors={lane.lane: lane.cursor for lane in last})
    next(stream)
    assert 0 < sum(counts) < 100
    assert max(len(os.listdir("/dev/fd")) for _ in stream) <= files


@pytest.mark.parametrize("count", [1, 5, 70])
def test_validation_gives_each_sample_once(tmp_path, count):
    data = planned(corpus(tmp_path / "v", count, 9))
    rows = [row for lane in range(data.lanes) for row in ValidationLane(data.mix.plan, lane).rows(99, 0)[0]]
    assert sorted(e.id for row in rows for dialogue in row for e in dialogue) == sorted(f"v{n}" for n in range(count))


def test_long_samples_are_dropped_and_counted_and_a_source_of_only_those_is_an_error(tmp_path):
    folder = corpus(tmp_path / "d", 40, frames=(100, 160))
    steps = list(lane_steps(planned(folder, max_dropped=1), range(5)))
    assert "row_audio_steps" in next(iter(sum((lane.contents.dropped for lane in steps[0]), Counter())))
    assert all(example.encoding.term_counts[0] < 128 for step in steps for example in examples(step))
    with pytest.raises(VoicegraftError, match=r"no usable sample.*row_audio_steps"):
        next(lane_steps(planned(folder, row_audio_steps=50, max_dropped=1), range(1)))


def test_a_length_in_passes_resolves_to_about_that_many_samples(tmp_path):
    data = planned(corpus(tmp_path / "d", 600), {"only": Stage(passes=2)})
    drawn = sum(len(examples(step)) for step in lane_steps(data, range(data.schedule.total_steps)))
    assert drawn == pytest.approx(1200, rel=0.1)


def test_sources_of_different_codecs_are_refused(tmp_path):
    data = planned({"a": Source(corpus(tmp_path / "a", 2)), "b": Source(corpus(tmp_path / "b", 2, codebooks=2))})
    with pytest.raises(VoicegraftError, match="not interchangeable"):
        _ = data.codec


def test_learning_rates():
    stages = (Stage(lr=1, warmup=0.2), Stage(lr=0.5, final_lr=0.1, decay="cosine", warmup=0))
    schedule = Schedule(("a", "b"), stages, (10, 4))
    assert [schedule.learning_rate(step) for step in (0, 1, 2, 6, 10, 12)] == pytest.approx([0.5, 1, 1, 0.5, 0.5, 0.3])

"""The data stream with no model."""

from lightning import seed_everything

from voicegraft.datamodules import DialogueDataModule
from voicegraft.datamodules.batch import RowLayout
from voicegraft.datamodules.lanes import share_of
from voicegraft.datamodules.loaders import RankStream
from voicegraft.datamodules.packing import Encoding, Size
from voicegraft.training.schedule import Stage


class CountingLayout(RowLayout):
    """A position for each four characters, and an audio step for each block of tokens."""

    def encode(self, dialogue, stage, random):
        sizes = stage.block_size_weights
        k = random.choices(list(sizes), list(sizes.values()))[0]
        tokens = len(dialogue.turns[-1].tokens)
        positions, steps = sum(len(turn.content) for turn in dialogue.turns) // 4, tokens // k + 1
        return Encoding(Size(positions + 8, steps), Size(positions + 4, steps), (tokens,), k)

    def collate(self, rows):
        raise NotImplementedError("these tests stop at rows")


def planned(train, stages=None, seed=0, **options):
    seed_everything(seed, verbose=False)
    data = DialogueDataModule(train, **{"row_positions": 200, "row_audio_steps": 128, "pack_buffer": 4} | options)
    data.plan_stream(CountingLayout(), stages or {"only": Stage(steps=10**6)})
    return data


def lane_steps(data, steps, ranks=1, workers=0, cursors=None):
    """For each step, all its lanes, gathered from streams that run apart as ranks would."""
    per_lane = data.rows_per_step // data.lanes
    shared = {"plan": data.mix.plan, "schedule": data.schedule, "rows_per_lane": per_lane, "step_range": steps}
    shares = [share_of(data.rows_per_step, rank, ranks) for rank in range(ranks)]
    streams = [RankStream(rows=rows, cursors=cursors or {}, **shared) for rows in shares]
    for parts in zip(*(stream.steps(workers) for stream in streams), strict=True):
        yield [lane for part in parts for lane in part]


def examples(step):
    return [example for lane in step for row in lane.rows for dialogue in row for example in dialogue]


def outline(step):
    return [
        [[(each.id, each.encoding.content) for each in turns] for turns in row] for lane in step for row in lane.rows
    ]

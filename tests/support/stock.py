"""The tiny recipes' parts, made in Python for a stock Trainer."""

from pathlib import Path

import torch
from lightning import Trainer, seed_everything

from voicegraft.backbones import TinyBackbone, TinyEncoder
from voicegraft.callbacks import CKALayerSelection, CoreCocktail, Stage, StageSwitch
from voicegraft.datamodules import DialogueDataModule, Source
from voicegraft.lightning_modules import DrVoice, PrimeSpeech
from voicegraft.models.transformer import TransformerShape

# Six steps of two micro-batches, across a stage boundary. `Parts` and these options describe the same run.
SHORT_RECIPE = {
    "prime": ["--stages.next_token.steps=3", "--stages.mtp.steps=3", "--cka.turns=8"],
    "drvoice": ["--stages.learn.steps=3", "--stages.refine.steps=3"],
}
ROWS = {"rows_per_step": 2, "row_positions": 160, "row_audio_steps": 160}


class Parts:
    def __init__(self, method, shards, first_stage=None, **model_options):
        self.method, self.shards, self.model_options = method, Path(shards), model_options
        self.first_stage = first_stage or {}

    def module(self, cls=None):
        seed_everything(0, verbose=False)
        if self.method == "prime":
            shape = TransformerShape(layers=2, width=32, head_width=16)
            options = {"backbone": TinyBackbone(), "post_decoder": shape, "mtp_hidden": 32}
            return (cls or PrimeSpeech)(**options | self.model_options)
        shape = TransformerShape(layers=1, width=32, head_width=16)
        options = {"speech_head": shape, "speech_embedding_width": 16}
        return (cls or DrVoice)(TinyBackbone(depth=2), TinyEncoder(), **options | self.model_options)

    def data(self, **options):
        turns = {"turns_per_dialogue": 3} if self.method == "prime" else {}
        sources = {"train": str(self.shards / "train"), "val": {"val": Source(str(self.shards / "val"))}}
        return DialogueDataModule(**sources | ROWS | turns | {"pack_buffer": 8} | options)

    def callbacks(self):
        if self.method == "prime":
            stages = {
                "next_token": Stage(steps=3, lr=3e-3, final_lr=1e-3, **self.first_stage),
                "mtp": Stage(steps=3, lr=3e-3, block_sizes={4: 0.6, 2: 0.2, 1: 0.2}),
            }
            return [StageSwitch(stages), CKALayerSelection(turns=8)]
        stages = {
            "learn": Stage(steps=3, lr=3e-3, final_lr=1e-3, decay="cosine", **self.first_stage),
            "refine": Stage(steps=3, lr=1e-3, final_lr=1e-4, decay="cosine"),
        }
        return [StageSwitch(stages), CoreCocktail("refine", alpha=0.5)]

    def trainer(self, folder, callbacks=(), **options):
        quiet = {"logger": False, "enable_model_summary": False, "enable_progress_bar": False}
        shared = {"accelerator": "cpu", "default_root_dir": folder, "gradient_clip_val": 1.0, "log_every_n_steps": 1}
        return Trainer(callbacks=[*self.callbacks(), *callbacks], **quiet | shared | options)

    def fit(self, folder, callbacks=(), ckpt_path=None, cls=None, **options):
        trainer = self.trainer(folder, callbacks, **options)
        trainer.fit(self.module(cls), datamodule=self.data(), ckpt_path=ckpt_path)
        return trainer

    def options(self):
        """The same run as options of `voicegraft fit`."""
        data = [f"--data.train={self.shards / 'train'}", f"--data.val={self.shards / 'val'}", "--data.test=null"]
        rows = [f"--data.{name}={value}" for name, value in ROWS.items()]
        return [f"--config=tiny-{self.method}", *SHORT_RECIPE[self.method], *data, *rows]


def saved(trainer, path):
    trainer.save_checkpoint(path)
    return torch.load(path, weights_only=True)

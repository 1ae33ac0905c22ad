"""Chooses PRIME-Speech's tap: the backbone layer whose output the post-decoder reads."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from voicegraft.backbones import Modality
from voicegraft.console import say
from voicegraft.errors import VoicegraftError
from voicegraft.lightning_modules import PrimeSpeech
from voicegraft.methods.prime_speech.cka import linear_cka
from voicegraft.methods.prime_speech.layout import PrimeBatch
from voicegraft.models.transformer import normalise
from voicegraft.training.media import log_figure, log_text


class TurnViews(NamedTuple):
    """Holds several views of one turn, each a mean over its positions."""

    states: Tensor  # [layers, width]
    words: Tensor  # the embeddings of the reply's text
    speech: Tensor | None  # the encoding of the user's speech
    histogram: Tensor  # of the reply's speech tokens


class CKALayerSelection(Callback):
    """Picks the tap before training, unless the module has one, by centred kernel alignment (CKA).

    CKA measures how alike two views of the same turns are. A layer's score is the geometric mean of its likeness to
    the reply's words (meaning) and to the speech (sound).
    """

    def __init__(self, turns: int = 512, depth: tuple[float, float] = (0.4, 0.85)) -> None:
        """
        Args:
            turns: About how many replies to compare; whole steps are taken.
            depth: The layers to choose among, as shares of the backbone's depth.
        """
        if turns < 4 or not 0 <= depth[0] <= depth[1] <= 1:
            raise VoicegraftError("cka.turns must be at least 4, and cka.depth two rising shares from 0 to 1.")
        self.turns = turns
        self.depth = depth
        self.curves: dict[str, list[float]] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PrimeSpeech) or pl_module.tap_layer is not None:
            return
        if trainer.is_global_zero:
            say(f"Choosing the tap layer by CKA on about {self.turns} replies.")
        views = self._gather_views(trainer, pl_module)
        states = torch.stack([view.states for view in views]).unbind(dim=1)
        heard = [view.speech for view in views if view.speech is not None]
        sound = torch.stack(heard if len(heard) == len(views) else [view.histogram for view in views])
        words = torch.stack([view.words for view in views])
        meaning = [linear_cka(layer, words) for layer in states]
        acoustic = [linear_cka(layer, sound) for layer in states]
        scores = [math.sqrt(max(one, 0) * max(other, 0)) for one, other in zip(meaning, acoustic, strict=True)]
        self.curves = {"meaning": meaning, "acoustic": acoustic, "score": scores}
        lowest = max(1, math.ceil(self.depth[0] * len(states)))
        candidates = range(lowest, max(lowest, math.floor(self.depth[1] * len(states))) + 1)
        # Ranks on unlike processors may round differently, and all must tap the same layer.
        chosen = pl_module.data.ranks.gather(max(candidates, key=lambda layer: scores[layer - 1]))[0]
        pl_module.tap_layer = chosen
        if trainer.is_global_zero:
            self._report(trainer, chosen, candidates)

    def _gather_views(self, trainer: Trainer, module: PrimeSpeech) -> list[TurnViews]:
        """Returns all ranks' views of the first whole steps that hold enough replies."""
        views: list[TurnViews] = []
        own: list[TurnViews] = []
        for batch in module.data.loader(range(self.turns)):
            assert isinstance(batch, PrimeBatch) and batch.stamp
            with trainer.precision_plugin.forward_context():
                own += _turn_views(module, batch)
            if batch.stamp.closes_step:
                views += [view for part in module.data.ranks.gather(own) for view in part]
                own = []
                if len(views) >= self.turns:
                    break
        return views

    def _report(self, trainer: Trainer, chosen: int, candidates: range) -> None:
        from matplotlib.figure import Figure

        layers = range(1, len(self.curves["score"]) + 1)
        say(f"CKA chose layer {chosen} of {len(layers)}, with a score of {self.curves['score'][chosen - 1]:.3f}.")
        if not trainer.loggers:
            return
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        for name, values in self.curves.items():
            axes.plot(layers, values, marker="o", label=name)
        axes.axvspan(candidates[0] - 0.5, candidates[-1] + 0.5, color="0.92", label="candidates")
        axes.set(xlabel="layer", ylabel="linear CKA", title=f"Tap: layer {chosen}")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
        log_figure(trainer, "cka/curve", figure)
        rows = [f"{n:5d}" + "".join(f"{curve[n - 1]:10.4f}" for curve in self.curves.values()) for n in layers]
        log_text(trainer, "cka/table", "\n".join(["layer   meaning  acoustic     score", *rows]))
        for logger in trainer.loggers:  # `log` cannot be called before training
            logger.log_metrics({"cka/tap_layer": chosen}, step=0)

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves = state_dict["curves"]


def _turn_views(module: PrimeSpeech, batch: PrimeBatch) -> Iterator[TurnViews]:
    backbone = module.backbone
    vocabulary = module.codec.vocabulary
    for context in (context for row in batch.contexts for context in row):
        states = torch.stack(backbone.reply_states([[context.passage]], range(1, len(backbone.layers) + 1)))
        passage = context.passage
        sizes = [reply.text_tokens for reply in context.replies]
        said = torch.tensor(passage.token_ids)[torch.tensor(passage.modality) == Modality.REPLY]
        turns = states.float().split(sizes, dim=1)
        words = normalise(backbone.embed(said).float()).split(sizes)
        clips = passage.clips
        for number, (reply, turn) in enumerate(zip(context.replies, turns, strict=True)):
            if len(reply.blocks):
                tokens = torch.from_numpy(reply.blocks[reply.blocks >= 0])
                speech = backbone.speech_mean(clips[number]) if len(clips) == len(turns) else None
                histogram = tokens.bincount(minlength=vocabulary + 1) / len(tokens)
                yield TurnViews(
                    states=turn.mean(dim=1).cpu(),
                    words=words[number].mean(dim=0).cpu(),
                    speech=None if speech is None else speech.cpu(),
                    histogram=histogram,
                )

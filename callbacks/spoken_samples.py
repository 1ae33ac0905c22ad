"""Replies to listen to, in TensorBoard and in the run folder, and their word error rate."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from voicegraft.audio import Audio
from voicegraft.console import say
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardReader, ShardSet
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import UnusableSample, VoicegraftError
from voicegraft.evaluation.judge import Judge, load_judge
from voicegraft.evaluation.measures import character_errors, word_errors
from voicegraft.generation import Reply, ReplyOptions, SpeechModel
from voicegraft.pretrained import inference_dtype
from voicegraft.speech_codecs import Codec
from voicegraft.training.run_folder import RunFolder
from voicegraft.training.tensorboard import summary_writer, verbatim

SPARE_CANDIDATES, BATCH = 64, 16
ERROR_RATES = ("val/speech_wer", "val/speech_cer")


class SpokenSamples(Callback):
    """Speaks after each validation, and when the run reaches its last step. Rank 0 does; the others wait."""

    def __init__(self, count: int = 3, max_seconds: float = 20.0, judged: int = 0) -> None:
        """
        Args:
            count: How many replies to validation dialogues go to TensorBoard.
            max_seconds: The cap on each reply.
            judged: How many are transcribed by `data.judge`, for val/speech_wer. With both 0 no codec is loaded.
        """
        if min(count, judged) < 0:
            raise VoicegraftError("samples.count and samples.judged cannot be negative.")
        self.count, self.judged = count, judged
        self._options = ReplyOptions(max_seconds=max_seconds, max_text_tokens=128)
        self._spoken_step = -1
        self._codec: Codec | None = None
        self._judge: Judge | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not (self.count or self.judged) or not trainer.is_global_zero:
            return
        # What cannot load should fail now, not hours in.
        self._codec = pl_module.codec.load(pl_module.named_codec)
        if problem := self._codec.decoder_problem:
            say(f"Samples will be text only{', with no speech WER' if self.judged else ''}: {problem}.")
        elif self.judged and trainer.datamodule.val:
            data, dtype = trainer.datamodule, inference_dtype(trainer.strategy.root_device)
            self._judge = load_judge(data.judge, data.language, torch.device("cpu"), dtype)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        rates = self._speak(trainer, pl_module)
        if self.judged:  # every rank logs the same, so that all agree on the best checkpoint
            pl_module.log_dict(trainer.datamodule.ranks.gather(rates)[0], batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.global_step == trainer.max_steps and self._spoken_step != trainer.global_step:
            self._speak(trainer, pl_module)

    def _speak(self, trainer: Any, pl_module: Any) -> dict[str, float]:
        if not (self.count or self.judged):
            return {}
        self._spoken_step = trainer.global_step
        with pl_module.strategy.network_for_inference() as network:
            if network is None:
                return {}
            judged = self.judged if self._judge and not trainer.training else 0
            with trainer.precision_plugin.forward_context():
                answered = self._answer(pl_module.speech_model(network), trainer.datamodule, max(self.count, judged))
        for number, (dialogue, reply) in enumerate(answered[: self.count]):
            self._show(trainer, dialogue, reply, number)
        return self._error_rates([reply for _, reply in answered[:judged] if reply.spoken], pl_module.device)

    def _answer(self, model: SpeechModel, data: Any, wanted: int) -> list[tuple[Dialogue, Reply]]:
        sources = [_first_dialogues(each, wanted) for each in (data.val_shards or data.train_shards).values()]
        candidates = (dialogue for one_of_each in zip_longest(*sources) for dialogue in one_of_each if dialogue)
        answered: list[tuple[Dialogue, Reply]] = []
        while batch := list(islice(candidates, min(BATCH, wanted - len(answered)))):
            turns = [(model.conversation(replace(self._options, system=d.system)), d.exchanges[0][0]) for d in batch]
            replies = zip(batch, model.reply_many(turns), strict=True)
            answered += [(dialogue, reply) for dialogue, reply in replies if not isinstance(reply, UnusableSample)]
        return answered

    def _error_rates(self, replies: list[Reply], device: torch.device) -> dict[str, float]:
        if not (replies and self._judge and self._codec):
            return {}
        judge = self._judge
        judge.model.to(device)
        heard = judge.transcribe([self._codec.decode(reply.speech_tokens) for reply in replies])
        judge.model.cpu()  # between validations its memory is for training
        pairs = [(judge.normalise(one), judge.normalise(reply.text)) for one, reply in zip(heard, replies, strict=True)]
        counts = ([word_errors(*pair) for pair in pairs], [character_errors(*pair, judge.language) for pair in pairs])
        sums = torch.tensor(counts).sum(dim=1).tolist()
        # A model that says nothing must not look perfect.
        return {
            name: errors / length if length else 1.0 for name, (errors, length) in zip(ERROR_RATES, sums, strict=True)
        }

    def _show(self, trainer: Any, dialogue: Dialogue, reply: Reply, number: int) -> None:
        assert self._codec
        user, reference = dialogue.exchanges[0]
        sounds: dict[str, Audio] = {"prompt": user.clip.audio} if user.clip else {}
        for name, tokens in (("reply", reply.speech_tokens), ("reference", reference.tokens)):
            if tokens is not None and not self._codec.decoder_problem:
                sounds[name] = self._codec.decode(tokens)
        text = (
            f"id:        {dialogue.id}\nprompt:    {user.as_text or '(speech)'}\nreply:     {reply.text}\n"
            f"reference: {reference.content}\nstopped:   {reply.stop_reason}\n"
        )
        if number == 0:
            folder = RunFolder(Path(trainer.default_root_dir)).samples
            folder.mkdir(exist_ok=True)
            for name, audio in sounds.items():
                audio.save_wav(folder / f"{name}.wav")
            (folder / "reply.txt").write_text(text, encoding="utf-8")
        if writer := summary_writer(trainer):
            writer.add_text(f"sample_{number + 1}/text", verbatim(text), trainer.global_step)
            for name, audio in sounds.items():
                if len(audio.samples):
                    samples = audio.samples.clamp(-1, 1)
                    writer.add_audio(f"sample_{number + 1}/{name}", samples, trainer.global_step, audio.rate)


def _first_dialogues(shards: ShardSet, wanted: int) -> Iterator[Dialogue]:
    """With some to spare, for those that the model cannot take. Damage is for the loaders to report."""
    samples = (sample for shard in shards.shards for sample in ShardReader(shard))
    with suppress(StorageError):
        for sample in islice(samples, wanted + SPARE_CANDIDATES):
            with suppress(DamagedSample):
                yield sample.decode()

"""Replies to listen to, in TensorBoard and in the run folder."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lightning import Callback

from voicegraft.audio import Audio
from voicegraft.console import say
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.corpus.shard_format import DamagedSample
from voicegraft.corpus.shard_reader import ShardReader
from voicegraft.corpus.storage import StorageError
from voicegraft.errors import UnusableSample
from voicegraft.generation import ReplyOptions, SpeechModel
from voicegraft.speech_codecs import Codec
from voicegraft.training.run_folder import RunFolder
from voicegraft.training.tensorboard import summary_writer, verbatim

CANDIDATES = 64


class SpokenSamples(Callback):
    """Speaks after each validation, and when the run reaches its last step."""

    def __init__(self, count: int = 3, max_seconds: float = 20.0) -> None:
        """
        Args:
            count: How many validation dialogues to answer. With 0 the codec is never loaded.
            max_seconds: The cap on each reply; the other ranks wait meanwhile.
        """
        self.count, self._options = count, ReplyOptions(max_seconds=max_seconds, max_text_tokens=128)
        self._spoken_step = -1
        self._codec: Codec | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.count and trainer.is_global_zero:  # a codec that cannot load should fail now, not hours in
            self._codec = pl_module.codec.load(pl_module.named_codec)
            if problem := self._codec.decoder_problem:
                say(f"Samples will be text only: {problem}.")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._speak(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            self._speak(trainer, pl_module)

    def _speak(self, trainer: Any, pl_module: Any) -> None:
        if not self.count or self._spoken_step == trainer.global_step:
            return
        self._spoken_step = trainer.global_step
        with pl_module.strategy.network_for_inference() as network:
            if network is None:
                return
            model, spoken = pl_module.speech_model(network), 0
            for dialogue in _candidates(trainer.datamodule):
                with suppress(UnusableSample):
                    self._answer(trainer, model, dialogue, spoken)
                    spoken += 1
                if spoken == self.count:
                    break

    def _answer(self, trainer: Any, model: SpeechModel, dialogue: Dialogue, number: int) -> None:
        assert self._codec
        user, reference = dialogue.exchanges[0]
        options = replace(self._options, system=dialogue.system)
        with trainer.precision_plugin.forward_context():
            reply = model.conversation(options).reply(user)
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


def _candidates(data: Any) -> list[Dialogue]:
    """Damage is for the loaders to report."""
    dialogues = []
    for shards in (data.val_shards or data.train_shards).values():
        with suppress(StorageError):
            for sample in islice(ShardReader(shards.shards[0]), CANDIDATES):
                with suppress(DamagedSample):
                    dialogues.append(sample.decode())
    return dialogues

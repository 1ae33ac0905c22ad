"""The model card: all that is needed, besides the weights, to rebuild a trained model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from voicegraft.component import Spec, class_path, resolve_class, to_plain
from voicegraft.errors import VoicegraftError
from voicegraft.generation.sampling import Sampling
from voicegraft.speech_codecs import CodecIdentity
from voicegraft.training.schedule import Stage

if TYPE_CHECKING:
    from voicegraft.generation.base import SpeechModel


@dataclass(frozen=True, kw_only=True)
class JudgeChoice:
    """Names the recogniser that `evaluate` uses by default, and the language that it listens for."""

    name: str
    language: str


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """Records how the model was trained, as far as `validate` needs it to compute the same losses."""

    module: Spec  # the LightningModule
    builds_network: bool  # whether that is a subclass with a network of its own, which inference then needs
    stage: Stage  # of the latest step
    seed: int
    rows: dict[str, int | None]  # the DataModule's settings that shape a row
    val_data: dict[str, list[str]] = field(default_factory=dict)  # by source; local shards only


@dataclass(frozen=True, kw_only=True)
class ModelCard(ABC):
    """Travels with checkpoints and exports. Each method adds its own fields in a subclass, which the file names.

    Fields may be numbers, text, lists, dicts and dataclasses of those. The LightningModule fills in the ones here.
    """

    codec: CodecIdentity
    method: str = ""
    step: int = 0
    frozen_fingerprint: str = ""  # identifies the pretrained weights that are not saved
    left_out: tuple[str, ...] = ()  # the parts of the network that hold such weights
    speech_sampling: Sampling = field(default_factory=Sampling)
    system: str | None = None  # the system prompt of dialogues that have none
    test_data: str | None = None
    test_match: str = "exact"
    judge: JudgeChoice | None = None
    training: TrainingSetup | None = None

    @abstractmethod
    def new_model(self) -> "SpeechModel":
        """Builds the model on the CPU with its frozen parts, ready for the saved weights to be loaded into it."""

    @property
    def speakers(self) -> Sequence[str]:
        """The voices that a reply can ask for."""
        return ()

    @property
    def pretrained_names(self) -> list[str]:
        """The hub names or folders of the pretrained models, other than the codec, that loading it needs."""
        specs = (value for value in vars(self).values() if isinstance(value, dict) and "class_path" in value)
        arguments = [spec.get("init_args", {}) for spec in specs]
        return list(dict.fromkeys(each[key] for each in arguments for key in ("name", "recogniser") if key in each))

    def without_locations(self) -> Self:
        """Returns it without the folders and addresses of the data and caches that it was trained with."""
        if self.training is None:
            return replace(self, test_data=None)
        module = self.training.module
        arguments = {name: value for name, value in module["init_args"].items() if not name.endswith("_cache")}
        training = replace(self.training, module=module | {"init_args": arguments}, val_data={})
        return replace(self, test_data=None, training=training)

    def merged_with_base(self, weights: dict[str, Tensor], alpha: float) -> dict[str, Tensor]:
        """Returns the weights for `export --alpha`, in a method that fine-tunes a pretrained model."""
        raise VoicegraftError(f"--alpha needs a model whose LLM was trained, and this is a {self.method} model.")

    def to_plain(self) -> dict[str, Any]:
        return {"class_path": class_path(type(self)), **to_plain(self)}

    @staticmethod
    def from_plain(fields: dict[str, Any], name: str) -> "ModelCard":
        """Returns the card of the class that the fields name. `name` is their file, for messages."""
        cls = resolve_class(fields["class_path"], ModelCard)  # type: ignore[type-abstract]
        try:
            return TypeAdapter(cls).validate_python(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise VoicegraftError(f"The model card of {name} is damaged at {place}: {first['msg']}.") from error

"""DrVoice's training as one would first write it with transformers, on our module's own weights."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from speed.plain_prime import IGNORED
from voicegraft.corpus.dialogue import Dialogue
from voicegraft.lightning_modules import DrVoice
from voicegraft.training.schedule import Stage


class PlainDrVoice:
    def __init__(self, module: DrVoice) -> None:
        self.module = module
        self.network = module.network

    def parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    def collate(self, dialogues: Sequence[Dialogue]) -> dict[str, Tensor]:
        rows = [self._row(dialogue) for dialogue in dialogues]
        return {
            name: pad_sequence([row[name] for row in rows], True, IGNORED * ("labels" in name)).to(self.module.device)
            for name in rows[0]
        }

    def _row(self, dialogue: Dialogue) -> dict[str, Tensor]:
        script = self.module.layout.encode(dialogue, Stage(), random.Random(0)).content
        length = len(script.token_ids)
        size = self.network.config.group_size

        def spread(total: int, filler: int, places: Sequence[int], values: Sequence[int]) -> Tensor:
            return torch.full((total,), filler).index_put((torch.tensor(places),), torch.tensor(values))

        slots = [script.speaking_at[place // size] * size + place % size for place in script.token_places]
        grouped = [at * size + slot for at in script.grouped_at for slot in range(size)]
        starts = [
            slot for slot, token in zip(slots, script.previous, strict=True) if token == self.network.config.end_id
        ]
        return {
            "token_ids": torch.tensor(script.token_ids),
            "attention_mask": torch.ones(length, dtype=torch.long),
            "groups": spread(length * size, 0, grouped, script.groups).view(length, size),
            "has_group": spread(length, 0, script.grouped_at, [1] * len(script.grouped_at)),
            "text_labels": spread(length, IGNORED, script.text_at, script.text),
            "previous": spread(length * size, 0, slots, script.previous),
            "head_positions": torch.arange(length * size) - spread(length * size, 0, starts, starts).cummax(0).values,
            "speech_labels": spread(length * size, IGNORED, slots, script.speech),
        }

    def loss(self, batch: dict[str, Tensor], counts: Tensor) -> Tensor:
        """This batch's share of a step that has `counts` text and speech targets."""
        network = self.network
        head = self.network.speech_head
        rows = len(batch["token_ids"])
        text = network.llm.get_input_embeddings()(batch["token_ids"])
        speech = network.grouping(batch["groups"].flatten(0, 1)).view_as(text) * batch["has_group"][..., None]
        output = network.llm(
            inputs_embeds=text + speech,
            attention_mask=batch["attention_mask"],
            output_hidden_states=True,
            use_cache=False,
        )
        logits = output.logits[..., : network.config.text_vocabulary].flatten(0, 1).float()
        text_loss = cross_entropy(logits, batch["text_labels"].flatten(), reduction="sum")

        states = output.hidden_states[-1].flatten(0, 1)
        chosen = text.roll(-1, dims=1).flatten(0, 1)
        conditions = head.conditions(states, chosen, network.speaker_embedding.weight).unflatten(0, (rows, -1))
        inputs = conditions + head.embedding(batch["previous"])
        # transformers keeps apart the stretches whose positions restart.
        refined = head.refiner.decoder(inputs_embeds=inputs, position_ids=batch["head_positions"], use_cache=False)[0]
        logits = head.output.heads[0](refined).flatten(0, 1).float()
        return (
            text_loss / counts[0] + cross_entropy(logits, batch["speech_labels"].flatten(), reduction="sum") / counts[1]
        )

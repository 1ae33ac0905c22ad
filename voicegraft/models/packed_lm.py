"""Running a transformers model on a flat sequence of dialogues that must not see each other."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

SPANS_A_ROW = 4  # rows hold about this many of the longest span: little padding, and attention stays short


class RowPlan:
    """Where each span goes in a [rows, positions] grid."""

    def __init__(self, lengths: Sequence[int], may_share_rows: bool, device: torch.device) -> None:
        count = -(-sum(lengths) // (SPANS_A_ROW * max(lengths))) if may_share_rows else len(lengths)
        loads, places = [(0, row) for row in range(count)], [(0, 0)] * len(lengths)
        for span in sorted(range(len(lengths)), key=lambda span: -lengths[span]):
            load, row = places[span] = heapq.heappop(loads)
            heapq.heappush(loads, (load + lengths[span], row))
        self._shape = (count, width := max(loads)[0])
        index = torch.cat(
            [row * width + start + torch.arange(n) for (start, row), n in zip(places, lengths, strict=True)]
        )
        # Padding carries on counting from the row's last span, so it joins that span and follows all of it.
        restarts = torch.zeros(self._shape, dtype=torch.long)
        for start, row in places:
            restarts[row, start] = start
        positions = torch.arange(width) - restarts.cummax(dim=1).values
        positions = positions.clamp(max=max(lengths) - 1).to(device, non_blocking=True)
        self.index = index.to(device, non_blocking=True)
        # transformers isolates packed dialogues only with restarting positions, no mask and no cache.
        self._options = {"use_cache": False} | ({"position_ids": positions} if may_share_rows else {})

    def inputs(self, embeddings: Tensor) -> dict[str, Any]:
        grid = embeddings.new_zeros(self._shape[0] * self._shape[1], embeddings.shape[1])
        return {"inputs_embeds": grid.index_copy(0, self.index, embeddings).view(*self._shape, -1), **self._options}

    def flatten(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1).index_select(0, self.index)


class PretrainedDecoder(nn.Module):
    """The layers of a small pretrained LM, with the interface of our own `Transformer`."""

    def __init__(self, decoder: Any, isolates_packed_spans: bool) -> None:
        super().__init__()
        unused = nn.Embedding.from_pretrained(torch.zeros(1, decoder.get_input_embeddings().weight.shape[1]))
        decoder.set_input_embeddings(unused)
        self.decoder, self._isolates = decoder, isolates_packed_spans

    def over_spans(self, states: Tensor, lengths: Sequence[int]) -> Tensor:
        plan = RowPlan(lengths, self._isolates, states.device)
        return plan.flatten(self.decoder(**plan.inputs(states))[0])

    def open_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.decoder.config)

    def step(self, state: Tensor, cache: Any) -> Tensor:
        return self.decoder(inputs_embeds=state[None], past_key_values=cache, use_cache=True)[0][0]

"""Fill in 15% of a document's tokens. Those that truncation cuts off count as wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, PreTrainedModel

from benchmarks.quality.task import Task

_SHARE = 0.15


class MaskedLM(Task[int]):
    """An output is the number of tokens filled in rightly."""

    MODEL = "distilbert/distilroberta-base"
    HEAD = AutoModelForMaskedLM
    METRIC = "accuracy"
    TRAINED_LENGTH = 512

    def make_items(self) -> None:
        self.items = []
        for length in self.lengths:
            text = " ".join(self.source.passage(length - 2))
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            masked = [self.source.chance.random() < _SHARE for _ in ids]
            self.items.append((torch.tensor(ids), torch.tensor(masked)))

    def read(self, model: PreTrainedModel, limit: int, item: int) -> int:
        return self._right(model, *(x[: limit - 2] for x in self.items[item]))

    def read_in_chunks(self, item: int) -> int:
        ids, masked = (x.split(self.stock_limit - 2) for x in self.items[item])
        return sum(self._right(self.stock, *chunk) for chunk in zip(ids, masked, strict=True))

    def _right(self, model: PreTrainedModel, ids: Tensor, masked: Tensor) -> int:
        first, last = torch.tensor(self.tokenizer.encode("")).split(1)
        shown = torch.cat([first, ids.masked_fill(masked, self.tokenizer.mask_token_id), last])
        hidden = model.base_model(shown[None]).last_hidden_state[0, 1:-1]
        return int((self.stock.lm_head(hidden[masked]).argmax(1) == ids[masked]).sum())

    def score(self, outputs: Sequence[int], items: Sequence[int]) -> float:
        return sum(outputs[at] for at in items) / sum(int(self.items[at][1].sum()) for at in items)

"""A span-ranking head: keep the likeliest mentions, and give each an antecedent or none."""

from typing import Any, cast

import torch
from torch import Tensor, nn

WIDTH = 128  # of a span's vector


class SpanRanker(nn.Module):
    """Takes one document at a time. The encoder reads at most `limit` tokens in a pass."""

    def __init__(
        self, encoder: Any, longest: int, mentions_per_word: float, limit: int | None = None
    ) -> None:
        super().__init__()
        self.limit = limit
        self.encoder, self.longest, self.mentions_per_word = encoder, longest, mentions_per_word
        self.edges = nn.Linear(encoder.config.hidden_size, 2 * WIDTH)
        self.length = nn.Embedding(longest, WIDTH)
        nn.init.zeros_(self.length.weight)
        self.mention = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, 1))
        self.pair = nn.Linear(WIDTH, WIDTH, bias=False)

    def states(self, ids: Tensor) -> Tensor:
        """Chunks overlap by a quarter, and each gives the nearer half of what they share."""
        if self.limit is None or len(ids) <= self.limit:
            return cast(Tensor, self.encoder(input_ids=ids[None])[0][0])
        size, margin = self.limit - 2, self.limit // 8
        parts, done = [], 0
        for start in range(1, len(ids) - 1 - 2 * margin, size - 2 * margin):
            chunk = torch.cat([ids[:1], ids[start:-1][:size], ids[-1:]])
            stop = start + size - margin if start + size < len(ids) - 1 else len(ids)
            own = self.encoder(input_ids=chunk[None])[0][0]
            parts.append(own[done - start + 1 : stop - start + 1])
            done = stop
        return torch.cat(parts)

    def forward(
        self, input_ids: Tensor, word_edges: Tensor, mentions: Tensor | None = None
    ) -> dict[str, Tensor]:
        """
        Args:
            input_ids: (1, tokens).
            word_edges: (1, words, 2): each word's first and last token.
            mentions: (1, M, 3), for training: first word, last word and entity.

        Returns:
            "loss", or "links" (1, K, 4): the first and last word of a mention, then of its
            antecedent, or of itself if it has none. "scores" (1, K) has each link's probability.
        """
        begins, ends = self.edges(self.states(input_ids[0])).chunk(2, 1)
        begins, ends = begins[word_edges[0, :, 0]], ends[word_edges[0, :, 1]]
        words, extra = (torch.arange(n, device=ends.device) for n in (len(ends), self.longest))
        first, extra = (words[:, None] + extra < len(words)).nonzero(as_tuple=True)
        spans = torch.stack([first, first + extra], 1)
        vectors = begins[first] + ends[first + extra] + self.length(extra)
        scores = self.mention(vectors)[:, 0].float()

        entity = torch.full_like(first, -1)
        if mentions is not None:
            table = first.new_full((len(words), self.longest), -1)
            start, stop, number = mentions[
                0, mentions[0, :, 1] - mentions[0, :, 0] < self.longest
            ].T
            table[start, stop - start] = number
            entity = table[first, extra]
        # Training always keeps the true mentions, or at first it would see no links.
        count = max(int(self.mentions_per_word * len(words)), int((entity >= 0).sum()), 1)
        kept = (
            scores.where(entity < 0, torch.inf).topk(min(count, len(scores))).indices.sort().values
        )

        pairs = self.pair(vectors[kept]) @ vectors[kept].T / WIDTH**0.5
        pairs = pairs.float() + scores[kept, None] + scores[kept]
        # The diagonal stands for having no antecedent, and scores 0.
        pairs = pairs.tril(-1).where(kept[:, None] >= kept, -torch.inf)
        if mentions is None:
            links = torch.cat([spans[kept], spans[kept[pairs.argmax(1)]]], 1)
            return {"links": links[None], "scores": pairs.softmax(1).amax(1)[None]}

        right = ((entity[kept, None] == entity[kept]) & (entity[kept] >= 0)).tril(-1)
        right |= torch.diag(~right.any(1))
        ranking = pairs.logsumexp(1) - pairs.where(right, -torch.inf).logsumexp(1)
        detection = nn.functional.binary_cross_entropy_with_logits(
            scores, (entity >= 0).float(), reduction="sum"
        )
        return {"loss": (ranking.sum() + detection) / len(words)}

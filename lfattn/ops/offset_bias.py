"""Biases that would be N x N in full, worked out only for the pairs that attention sees."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lfattn.core import torch_private
from lfattn.core.call import QKV, Call, ContentBias
from lfattn.ops.functional import compute

_HIDDEN = -30_000.0  # finite in float16


def by_query(terms: Tensor, buckets: Tensor) -> ContentBias:
    """One that has no terms by key."""
    return ContentBias(terms, terms.new_zeros(()).expand_as(terms), buckets)


class BiasByHead:
    """`of(heads)` is the bias for a slice of the heads. It is many times as large as the query."""

    def __init__(self, of: Callable[[slice], ContentBias]) -> None:
        self.of = of

    def attend(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, with one head's bias held at a time."""
        (query, key, value), steps = call.qkv, call.pattern.dilation
        group, results = query.shape[1] // key.shape[1], []
        for head in range(query.shape[1]):
            own, shared = slice(head, head + 1), slice(head // group, head // group + 1)
            qkv = QKV(query[:, own], key[:, shared], value[:, shared])
            pattern = call.pattern._replace(dilation=(steps[head % len(steps)],))
            results.append(compute(call._replace(qkv=qkv, pattern=pattern, content=self.of(own))))
        outs, lses = zip(*results, strict=True)
        # In the layout that transformers goes on with.
        return torch.stack([x[:, 0] for x in outs], 2).transpose(1, 2), torch.cat(lses, 1)


class OffsetBias:
    """`within(R)` is the bias for the offsets from -R to R. It is wrong beyond them."""

    def __init__(self, within: Callable[[int], BiasByHead]) -> None:
        self.within = within


class PairBias:
    """A bias that all layers share, and that gets no gradient.

    `between(i, j)` takes tokens' indices that broadcast to (n, m), and gives (B, H, n, m).
    """

    def __init__(self, between: Callable[[Tensor, Tensor], Tensor], tokens: Tensor) -> None:
        self.between, self.index = between, torch.arange(tokens.shape[1], device=tokens.device)
        self._kept: dict[object, Tensor] = {}

    def within(self, reach: int, hidden: Tensor | None = None) -> ContentBias:
        """For the offsets up to `reach`. It hides the keys that `hidden`, (B, N), marks."""
        i, columns = self.index[:, None], torch.arange(2 * reach + 1, device=self.index.device)

        def terms() -> Tensor:
            j = (i + columns - reach).clamp(0, i.shape[0] - 1)
            found = self.between(i, j)
            return found if hidden is None else found.masked_fill(hidden[:, None, j], _HIDDEN)

        return by_query(self._once((reach, hidden is None), terms), columns)

    def attend(self, call: Call, reach: int) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. The op takes the band, and torch the global tokens."""
        (query, key, value), (real, is_global, segments, _) = call.qkv, call.masks
        assert is_global is not None
        is_real, is_key = (
            torch.ones_like(is_global) if x is None else x for x in (real, call.masks.real_keys)
        )
        is_global = is_global & is_key
        # Those that are global in any example. The first is there so that some are.
        at = (is_global.any(0) | (self.index == 0)).nonzero()[:, 0]
        if torch.compiler.is_compiling():
            torch_private.promise(at.shape[0] >= 1)
        seen = is_real[:, :, None] & is_global[:, None, at]  # (B, N, G)
        if segments is not None:
            seen = seen & (segments[:, :, None] == segments[:, None, at])
        share = call.dropout.p if call.dropout else 0.0

        def scores(queries: Tensor, keys: Tensor, bias: Tensor, seen: Tensor) -> Tensor:
            found = (queries @ keys.mT).to(call.accumulate_dtype) * call.score_scale + bias
            return found.where(seen[:, None], _HIDDEN)

        local = call._replace(masks=call.masks._replace(global_attention_mask=None))
        out, lse = compute(local._replace(content=self.within(reach, is_global)))
        bias = self._once("columns", lambda: self.between(self.index[:, None], at[None]))
        columns = scores(query, key[:, :, at], bias, seen)
        columns = torch.cat([lse.clamp(min=_HIDDEN)[..., None], columns], 3)
        weights = columns.softmax(3).to(out.dtype)
        added = nn.functional.dropout(weights[..., 1:], share) @ value[:, :, at]
        out, lse = weights[..., :1] * out + added, columns.logsumexp(3)

        bias = self._once("rows", lambda: self.between(at[:, None], self.index[None]))
        rows = scores(query[:, :, at], key, bias, seen.mT & is_key[:, None])
        whole = nn.functional.dropout(rows.softmax(3).to(out.dtype), share) @ value
        is_row = is_global[:, None, at]
        out = out.index_copy(2, at, whole.where(is_row[..., None], out[:, :, at]))
        lse = lse.index_copy(2, at, rows.logsumexp(3).where(is_row, lse[:, :, at]))
        return out * is_real[:, None, :, None], lse

    def _once(self, name: object, work_out: Callable[[], Tensor]) -> Tensor:
        if torch.compiler.is_compiling():  # where a checkpointed layer may change nothing
            return work_out()
        if name not in self._kept:
            # Apart from autograd, so that a checkpoint's replay saves what the first run did.
            with torch.no_grad():
                self._kept[name] = work_out()
        return self._kept[name]

"""The op's flat argument list, and its translation to a `Call`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from lfattn.core.call import QKV, Call, ContentBias, Masks, Result, Upstream
from lfattn.core.dropout import Dropout
from lfattn.core.pattern import Pattern

_Triple = TypeVar("_Triple")
_NEEDS: dict[object, str] = {
    QKV: "global_qkv needs a query, a key and a value",
    ContentBias: "ContentBias needs two tensors and buckets",
}

# Exported programs freeze this list: it may only grow at the end, with defaults.
SIGNATURE = (
    "Tensor query, Tensor key, Tensor value, int left, int right, int[] dilation=[1], "
    "bool causal=False, int block=1, Tensor? attention_mask=None, "
    "Tensor? global_attention_mask=None, Tensor? segment_ids=None, Tensor? global_query=None, "
    "Tensor? global_key=None, Tensor? global_value=None, Tensor? bias=None, float? scale=None, "
    "float? softcap=None, float dropout_p=0.0, Tensor? seed=None, "
    "Tensor? bias_by_query=None, Tensor? bias_by_key=None, Tensor? bias_buckets=None, "
    "SymInt first_example=0, SymInt first_head=0, SymInt first_token=0, Tensor? key_mask=None"
)
_UPSTREAM = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool wants_bias"
BACKWARD_SIGNATURE = f"{_UPSTREAM}, {SIGNATURE}"


class Arguments(NamedTuple):
    """`SIGNATURE` in Python. The dispatcher leaves out trailing defaults; this restores them."""

    query: Tensor
    key: Tensor
    value: Tensor
    left: int
    right: int
    dilation: Sequence[int] = (1,)
    causal: bool = False
    block: int = 1
    attention_mask: Tensor | None = None
    global_attention_mask: Tensor | None = None
    segment_ids: Tensor | None = None
    global_query: Tensor | None = None
    global_key: Tensor | None = None
    global_value: Tensor | None = None
    bias: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None
    bias_by_query: Tensor | None = None
    bias_by_key: Tensor | None = None
    bias_buckets: Tensor | None = None
    first_example: int = 0
    first_head: int = 0
    first_token: int = 0
    key_mask: Tensor | None = None

    def call(self) -> Call:
        return Call(
            QKV(self.query, self.key, self.value),
            Pattern(self.left, self.right, tuple(self.dilation), self.causal, self.block),
            Masks(self.attention_mask, self.global_attention_mask, self.segment_ids, self.key_mask),
            _all_or_none(QKV, self.global_query, self.global_key, self.global_value),
            self.bias,
            self.scale,
            self.softcap,
            self._dropout(),
            _all_or_none(ContentBias, self.bias_by_query, self.bias_by_key, self.bias_buckets),
        )

    def _dropout(self) -> Dropout | None:
        if self.dropout_p == 0:
            return None
        if not 0 < self.dropout_p <= 1:
            raise ValueError(f"dropout_p must be between 0 and 1, got {self.dropout_p}.")
        if self.seed is None:
            raise ValueError(
                f"dropout_p={self.dropout_p} needs a seed. Pass torch.randint(2**30, ()), "
                "or call lfattn.sliding_window, which draws one."
            )
        return Dropout(
            self.dropout_p, self.seed, self.first_example, self.first_head, self.first_token
        )


def _all_or_none(kind: Callable[..., _Triple], a: Any, b: Any, c: Any) -> _Triple | None:
    if a is None and b is None and c is None:
        return None
    if missing := (a is None) + (b is None) + (c is None):
        raise ValueError(f"{_NEEDS[kind]}, got {3 - missing} of them. Pass all three or none.")
    return kind(a, b, c)


class BackwardArguments(NamedTuple):
    """`BACKWARD_SIGNATURE` in Python."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None
    wants_bias: bool
    forward: Arguments

    @staticmethod
    def parse(args: Sequence[Any]) -> "BackwardArguments":
        out, lse, grad_out, grad_lse, wants_bias, *forward = args
        return BackwardArguments(out, lse, grad_out, grad_lse, wants_bias, Arguments(*forward))

    @staticmethod
    def names() -> tuple[str, ...]:
        """Those of the flat arguments."""
        *own, _ = BackwardArguments._fields
        return (*own, *Arguments._fields)

    def flat(self) -> tuple[Any, ...]:
        *own, _ = self
        return (*own, *self.forward)

    def replaced(self, changes: Mapping[str, Any]) -> "BackwardArguments":
        """With other values for some of the flat arguments."""
        return self.parse(
            [changes.get(name, x) for name, x in zip(self.names(), self.flat(), strict=True)]
        )

    def upstream(self) -> Upstream:
        wants_bias = self.wants_bias and self.forward.bias is not None
        return Upstream(Result(self.out, self.lse), self.grad_out, self.grad_lse, wants_bias)


def _positions(*names: str) -> tuple[int, ...]:
    return tuple(Arguments._fields.index(name) for name in names)


FORWARD_POSITIONS = {name: at for at, name in enumerate(Arguments._fields)}
BACKWARD_POSITIONS = {name: at for at, name in enumerate(BackwardArguments.names())}
PROJECTIONS = _positions("query", "key", "value", "global_query", "global_key", "global_value")
CONTENT = _positions("bias_by_query", "bias_by_key")
(BIAS,) = _positions("bias")


def differentiated(arguments: Arguments, wants_bias: bool) -> list[str]:
    """The names of the arguments whose gradients the backward op returns, in its order."""
    given = [at for at, x in enumerate(arguments) if x is not None]
    return [Arguments._fields[at] for at in differentiated_among(given, wants_bias)]


def differentiated_among(given: Sequence[int], wants_bias: bool) -> list[int]:
    wanted = (*PROJECTIONS, *CONTENT, BIAS) if wants_bias else (*PROJECTIONS, *CONTENT)
    return [position for position in wanted if position in given]

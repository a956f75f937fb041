"""One examination for every encoder type. `make models` runs it and writes docs/models.md."""

import copy
import sys
import tempfile

import torch
import transformers
from packaging.version import Version
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lfattn
from compile_tests.support.models import pair_mask, tiny, tokens
from compile_tests.support.tools import ROOT
from lfattn.hf.models.table import REFUSED
from lfattn.hf.patching.target import Target
from lfattn.table import format_table

TEXT_TYPES = """
    albert bart bert big_bird bigbird_pegasus blenderbot blenderbot-small bros camembert canine
    clip_text_model convbert data2vec-text deberta deberta-v2 distilbert electra encoder-decoder
    ernie esm esmc eurobert flaubert fnet fsmt funnel gte ibert jina_embeddings_v3 layoutlm
    layoutlmv3 led lilt longformer longt5 luke m2m_100 marian markuplm mbart megatron-bert
    mobilebert modernbert modernvbert mpnet mra mt5 mvp neomme nllb-moe nomic_bert nystromformer
    openai_privacy_filter pegasus pegasus_x perceiver plbart prophetnet reformer rembert roberta
    roberta-prelayernorm roc_bert roformer seamless_m4t seamless_m4t_v2 splinter squeezebert
    switch_transformers t5 t5gemma t5gemma2 tapas tipsv2_text_model ultrabert ultravbert umt5 xlm
    xlm-roberta xlm-roberta-xl xlnet xmod yoso
""".split()  # noqa: SIM905
TYPES = [*TEXT_TYPES, "vit", "wav2vec2", "whisper"]
# Some types are newer than the oldest transformers that lfattn takes.
if Version(transformers.__version__) < Version("5.27"):
    TYPES = [name for name in TYPES if name in transformers.CONFIG_MAPPING]
LENGTH = 37
# Their stock code outside attention branches on data, so neither they nor we are one graph.
GRAPH_BREAKS = dict.fromkeys(
    ["openai_privacy_filter", "switch_transformers"],
    "its experts are chosen in Python, as in stock",
)


class MaskedSoftmax(TorchFunctionMode):
    """Adds a dense mask inside a stock model, wherever it takes a softmax over pairs of tokens."""

    def __init__(self, mask, layers):
        super().__init__()
        self.mask, self.layers, self.calls = mask, layers, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        length = self.mask.shape[-1]
        if function.__name__ == "softmax" and args[0].dim() > 2:
            scores = args[0]
            if scores.shape[-2] == length and scores.shape[-1] - length in (0, 1):  # 1 for a sink
                mask = torch.nn.functional.pad(self.mask, (0, scores.shape[-1] - length))
                masked = (scores.view(len(mask), -1, *scores.shape[-2:]) + mask).view_as(scores)
                args = (masked if self.layers[self.calls % len(self.layers)] else scores, *args[1:])
                self.calls += 1
        return function(*args, **kwargs or {})


class NoSquares(TorchDispatchMode):
    def __init__(self, length):
        super().__init__()
        self.length = length

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            assert not isinstance(x, torch.Tensor) or x.shape.count(self.length) < 2, function
        return result


def inputs_for(model_type):
    """The encoder's inputs, and which of its tokens are real."""
    if model_type == "vit":
        return {"pixel_values": torch.randn(2, 3, 24, 24)}, torch.ones(2, 37, dtype=torch.bool)
    if model_type == "whisper":
        return {"input_features": torch.randn(2, 80, 80)}, torch.ones(2, 40, dtype=torch.bool)
    inputs = tokens(LENGTH)
    real = inputs["attention_mask"].bool()
    if model_type == "wav2vec2":
        inputs = {"hidden_states": torch.randn(2, LENGTH, 32), "attention_mask": real}
    return inputs, real


def outcome(model, inputs, real):
    """The encoder's output at real tokens, and the gradients of all weights, end to end."""
    encoder = Target(model).encoder
    result = encoder(**copy.deepcopy(inputs))
    pooled = getattr(result, "pooler_output", None)
    out = torch.cat([x.flatten() for x in (result[0][real], pooled) if x is not None])
    weights = [p for p in encoder.parameters() if p.requires_grad]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    grads = torch.autograd.grad(out, weights, upstream, allow_unused=True, materialize_grads=True)
    return out.detach(), torch.cat([grad.flatten() for grad in grads])


def distance(found, expected):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


def is_one_graph(encoder, inputs):
    try:
        torch.compile(encoder, fullgraph=True, backend="eager")(**inputs)
    except torch._dynamo.exc.Unsupported:
        return False
    return True


def examine(model_type):
    """Raises if the type is served wrongly. Returns its row of the table."""
    stock = tiny(model_type, implementation="eager")
    if model_type in REFUSED:
        try:
            lfattn.patch(stock)
        except lfattn.UnsupportedModelError as error:
            assert repr(model_type) in str(error)
            return [model_type, "no", "", "", REFUSED[model_type]]
        raise AssertionError("it was not refused")

    inputs, real = inputs_for(model_type)
    is_global = torch.zeros_like(real)
    is_global[0, [0, 20]] = is_global[1, 11] = True
    with_globals = inputs | {"global_attention_mask": is_global}
    windows = [layer.window for layer in lfattn.describe(stock).layers]
    expected = outcome(stock, inputs, real)

    def patched(**options):
        return lfattn.patch(copy.deepcopy(stock), max_length=1, **options)

    # The same function: by its own windows, or by one wider than the input.
    same = patched() if any(windows) else patched(window=2 * real.shape[1])
    assert distance(outcome(same, inputs, real), expected) < 1e-4

    model = patched(window=4)
    found = outcome(model, with_globals, real)
    assert distance(found[:1], expected[:1]) > 1e-3, "the comparison can't see attention"
    if model_type in ("longformer", "led"):
        narrow = tiny(model_type, attention_window=4)
        assert distance(found, outcome(narrow, with_globals, real)) < 1e-4
    elif model_type != "longt5":  # whose stock scores are blocks, which no dense mask fits
        # A window of the caller's goes to the full layers, or to all if there are none.
        ours = [window is None or all(windows) for window in windows]
        full = (
            tiny(model_type, implementation="eager", sliding_window=1000) if all(windows) else stock
        )
        with MaskedSoftmax(pair_mask(real, 2, is_global), ours):
            assert distance(found, outcome(full, inputs, real)) < 1e-4

    encoder = Target(model).encoder
    with torch.no_grad():
        with NoSquares(real.shape[1]):
            eager = encoder(**copy.deepcopy(with_globals))[0]
        whole = model_type not in GRAPH_BREAKS
        if model_type == "neomme":  # with old versions, its own config lookups break the graph
            whole = is_one_graph(Target(stock).encoder, inputs)
        compiled = torch.compile(encoder, fullgraph=whole, backend="eager")
        torch.testing.assert_close(compiled(**copy.deepcopy(with_globals))[0], eager)
    torch.compiler.reset()

    longer = lfattn.patch(copy.deepcopy(stock), max_length=150)
    if "input_ids" in inputs:
        assert Target(copy.deepcopy(longer)).encoder(**tokens(150))[0].isfinite().all()
    with tempfile.TemporaryDirectory() as folder:
        longer.save_pretrained(folder)
        again = lfattn.from_pretrained(folder, attn_implementation="eager")
        assert distance(outcome(again, inputs, real)[:1], outcome(longer, inputs, real)[:1]) < 1e-5
    if stock.supports_gradient_checkpointing:
        model.train().gradient_checkpointing_enable()
        outcome(model, with_globals, real)
    assert distance(outcome(lfattn.unpatch(longer), inputs, real), expected) == 0
    try:
        lfattn.patch(stock, window=4, global_projections=True)
        projections = "yes"
    except lfattn.UnsupportedModelError:
        projections = "no"
    return [
        model_type,
        "yes",
        "no" if model_type in GRAPH_BREAKS else "yes",
        projections,
        GRAPH_BREAKS.get(model_type, ""),
    ]


HEADER = ["type", "served", "fullgraph", "global projections", "why not"]
PAGE = ROOT / "docs" / "models.md"


def main():
    rows = []
    for model_type in TYPES:
        print(model_type, file=sys.stderr)
        rows.append(examine(model_type))
    introduction = PAGE.read_text().partition("| type ")[0]
    PAGE.write_text(f"{introduction}{format_table([HEADER, *rows])}\n")


if __name__ == "__main__":
    main()

"""One examination for every type of text encoder. `verdicts.py` runs it."""

import copy
import inspect
import pickle
import tempfile

import pytest
import torch
import transformers
from packaging.version import Version
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lfattn
from compile_tests.support.internals import Target, encoder_of, objection
from compile_tests.support.models import ends, pair_mask, tiny, tokens

# Those with a row of their own, which the tests of each text feature go through.
TEXT_TYPES = """
    albert bart bert big_bird bigbird_pegasus blenderbot blenderbot-small camembert clip_text_model
    data2vec-text deberta deberta-v2 distilbert electra encoder-decoder ernie esm esmc eurobert
    flaubert fsmt gte ibert jina_embeddings_v3 layoutlm led lilt longformer longt5 m2m_100 marian
    markuplm mbart megatron-bert mobilebert modernbert modernvbert mpnet mt5 mvp neomme nomic_bert
    openai_privacy_filter pegasus plbart prophetnet rembert roberta roberta-prelayernorm roc_bert
    roformer seamless_m4t seamless_m4t_v2 splinter squeezebert switch_transformers t5 t5gemma
    t5gemma2 tapas tipsv2_text_model ultrabert ultravbert umt5 xlm xlm-roberta xlm-roberta-xl xmod
""".split()  # noqa: SIM905
# Some types are newer than the oldest transformers that lfattn takes.
IS_OLDER = Version(transformers.__version__) < Version("5.27")
TEXT_TYPES = [name for name in TEXT_TYPES if name in transformers.CONFIG_MAPPING]
# Older Switch models give their bias in place of their weights.
GIVES_NO_WEIGHTS = ["switch_transformers"] * (Version(transformers.__version__) < Version("5.15"))
LENGTH = 37
# Before attention, their stock code looks at what precedes a document: two mix each token with its
# neighbours, and TAPAS counts positions from the first token of a table cell.
MIXES_NEIGHBOURS = ("deberta-v2", "mobilebert", "tapas")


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
        for x in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            held = [size for size, stride in zip(x.shape, x.stride(), strict=True) if stride]
            assert held.count(self.length) < 2, function
        return result


def outcome(model, inputs, real):
    """The encoder's output at real tokens, and the gradients of all weights, end to end."""
    encoder = encoder_of(model)
    result = encoder(**copy.deepcopy(inputs))
    pooled = getattr(result, "pooler_output", None)
    out = torch.cat([x.flatten() for x in (result[0][real], pooled) if x is not None])
    weights = [p for p in encoder.parameters() if p.requires_grad]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    grads = torch.autograd.grad(out, weights, upstream, allow_unused=True, materialize_grads=True)
    return out.detach(), torch.cat([grad.flatten() for grad in grads])


def distance(found, expected):
    each = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(each).max())  # Python's max would drop a NaN


def compile_whole(encoder, inputs):
    """Whether it makes one graph, and the compiled output either way."""
    try:
        return True, torch.compile(encoder, fullgraph=True, backend="eager")(
            **copy.deepcopy(inputs)
        )[0]
    except (
        torch._dynamo.exc.Unsupported,
        torch._dynamo.exc.UserError,
        GuardOnDataDependentSymNode,
    ):
        torch.compiler.reset()
        return False, torch.compile(encoder, backend="eager")(**copy.deepcopy(inputs))[0]
    finally:
        torch.compiler.reset()


def examine(model_type):
    """Raises if the type is served wrongly. Returns its row of the table."""
    stock = tiny(model_type, implementation="eager")
    inputs = tokens(LENGTH)
    real = inputs["attention_mask"].bool()
    if model_type == "layoutlmv3":
        inputs["bbox"] = torch.randint(300, (2, LENGTH, 2, 2)).sort(2).values.flatten(2)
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
    pickled = pickle.dumps(model)  # before transformers adds hooks that don't pickle
    found = outcome(model, with_globals, real)
    assert distance(outcome(pickle.loads(pickled), with_globals, real), found) < 1e-6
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
            weights = encoder_of(full)(**copy.deepcopy(inputs), output_attentions=True)
        if model_type not in GIVES_NO_WEIGHTS:
            check_weights(model, with_globals, real, weights)

    encoder = encoder_of(model)
    with torch.no_grad():
        with NoSquares(real.shape[1]):
            eager = encoder(**copy.deepcopy(with_globals))[0]
        whole, compiled = compile_whole(encoder, with_globals)
        torch.testing.assert_close(compiled, eager)
        # Only what breaks the stock model's graph may break ours.
        assert whole or not compile_whole(encoder_of(stock), inputs)[0]
    check_replays(model, with_globals, real, found)
    check_subclass(stock, with_globals, real, found)
    unpads = check_unpadded(stock, model, with_globals)
    check_inputs(stock, same, inputs)
    # ProphetNet runs on by giving every later token its last position.
    assert reaches(same, 80) == reaches(stock, 80) or model_type == "prophetnet"

    assert reaches(lfattn.patch(copy.deepcopy(stock)), 150)
    longer = copy.deepcopy(stock)
    before = copy.deepcopy(stock.state_dict())
    lfattn.patch(longer, max_length=150)
    assert encoder_of(copy.deepcopy(longer))(**tokens(150))[0].isfinite().all()
    if not any(windows):
        assert distance(outcome(patched(), inputs, real), expected) < 1e-4
        check_short_documents(stock, longer)
    with tempfile.TemporaryDirectory() as folder:
        longer.save_pretrained(folder)
        named = None if hasattr(transformers, type(stock).__name__) else type(stock)
        again = lfattn.from_pretrained(folder, model_class=named, attn_implementation="eager")
        assert lfattn.describe(again) == lfattn.describe(longer)
        assert distance(outcome(again, inputs, real)[:1], outcome(longer, inputs, real)[:1]) < 1e-5
    check_weights_kept(longer, before)
    assert distance(outcome(lfattn.unpatch(longer), inputs, real), expected) == 0
    try:
        lfattn.patch(stock, window=4, global_projections=True)
        projections = True
    except lfattn.UnsupportedModelError:
        projections = False
    check_weights_kept(stock, before)
    shards = objection(Target(model)) is None  # test_sharded_models.py runs those that do
    return ["yes" if x else "no" for x in (whole, projections, unpads, shards)]


def check_weights(model, inputs, real, expected):
    """`output_attentions=True` changes no output, and gives stock's weights at real tokens."""
    found = encoder_of(model)(**copy.deepcopy(inputs), output_attentions=True)
    assert distance([found[0][real]], [expected[0][real]]) < 1e-4
    assert len(found.attentions) == len(expected.attentions) > 0
    for ours, theirs in zip(found.attentions, expected.attentions, strict=True):
        if model.config.model_type in ("squeezebert", "prophetnet"):  # stock returns scores
            theirs = (theirs + pair_mask(real, 2, inputs["global_attention_mask"])).softmax(3)
        ours, theirs = (x.transpose(1, 2)[real] for x in (ours, theirs))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def check_unpadded(stock, padded, inputs):
    """Whether `unpad=True` is served. If so, it must change nothing but the layers' work."""
    try:
        model = lfattn.patch(copy.deepcopy(stock), window=4, max_length=1, unpad=True)
    except lfattn.UnsupportedModelError as error:
        assert "unpad=True can't be honoured" in str(error) or not Target(stock).family.vouches
        return False
    real, sizes = inputs["attention_mask"].bool(), []
    real[1, :3] = real[0, 5:8] = False  # padding on both sides of a document, and within one
    inputs = inputs | {"attention_mask": real.long()}
    for module in Target(model).attention:
        module.register_forward_hook(
            lambda module, args, out: sizes.append(tree_leaves(out)[0].shape[:2])
        )
    assert distance(outcome(model, inputs, real), outcome(padded, inputs, real)) < 1e-4
    # A row keeps its first position, unless its tokens were moved there for a pooler.
    state = Target(model).state
    assert set(sizes) == {(1, 2 * LENGTH - 9 - (state.may_pool and not state.family.banded))}
    found, expected = (
        encoder_of(x)(**inputs, output_hidden_states=True).hidden_states for x in (model, padded)
    )
    assert distance([x[real] for x in found], [x[real] for x in expected]) < 1e-4
    return True


def check_weights_kept(model, before):
    """Only position tables may grow, and their first rows stay."""
    after = model.state_dict()
    for name, old in before.items():
        new = after[name]
        if new.shape != old.shape:
            assert "position" in name or name.endswith("token_type_ids")
            new = new[tuple(map(slice, old.shape))]
        assert torch.equal(new, old), name


def check_replays(model, inputs, real, expected):
    """Checkpointing by torch's wrapper, and by transformers, changes no gradient."""
    wrapped = copy.deepcopy(model)
    attention = set(Target(wrapped).attention)
    members = (m for x in wrapped.modules() if isinstance(x, torch.nn.ModuleList) for m in x)
    layers = {m for m in members if not attention.isdisjoint(m.modules())}
    apply_activation_checkpointing(wrapped, check_fn=layers.__contains__)
    assert distance(outcome(wrapped, inputs, real), expected) < 1e-5

    if model.supports_gradient_checkpointing:
        trained, runs = copy.deepcopy(model).train(), []
        for _ in range(2):
            torch.manual_seed(0)
            runs.append(outcome(trained, inputs, real))
            trained.gradient_checkpointing_enable()
        assert distance(*runs) < 1e-5


def check_subclass(stock, inputs, real, expected):
    """A `forward` of the user's own gets its caller's arguments, and the global tokens go past."""
    model, seen = copy.deepcopy(stock), []
    encoder = encoder_of(model)

    class Subclass(type(encoder)):
        def forward(self, attention_mask=None, **others):
            seen.append(attention_mask)
            others.pop("global_attention_mask", None)
            return super().forward(attention_mask=attention_mask, **others)

    encoder.__class__ = Subclass
    lfattn.patch(model, window=4, max_length=1)
    assert distance(outcome(model, inputs, real), expected) < 1e-5
    assert torch.equal(seen[-1], inputs["attention_mask"])


@torch.no_grad()
def check_inputs(stock, same, inputs):
    """`same` computes the stock model's function, so each input must mean the same to both."""
    stock, same = encoder_of(stock), encoder_of(same)
    ids, names = inputs["input_ids"], inspect.signature(stock.forward).parameters
    if "position_ids" in names:
        for second in (torch.arange(3, 20), torch.arange(40, 57)):  # a new start, and a gap
            given = {
                "input_ids": ids,
                "position_ids": torch.cat([torch.arange(3, 23), second]).repeat(2, 1),
            }
            given |= {"use_cache": False} if "use_cache" in names else {}
            assert distance(same(**given)[:1], stock(**given)[:1]) < 1e-4
    for name in ("cache", "past_key_values"):
        with pytest.raises(ValueError, match=f"^{name} is not supported"):
            same(**inputs, **{name: transformers.DynamicCache()})


def reaches(model, length):
    try:
        encoder_of(copy.deepcopy(model))(**tokens(length))
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False
    return True


def check_short_documents(stock, bare):
    """With no pattern named, they get the stock outputs, whatever else is in the batch."""
    limit = lfattn.describe(bare).full_length
    # A narrow window would show in them, and a lower limit keeps the long document cheap.
    bare = lfattn.patch(
        copy.deepcopy(bare), max_length=150, trained_length=None if limit < 100 else 64
    )
    padding = torch.full((1, 30), getattr(Target(stock).config, "pad_token_id", None) or 0)
    mixes = stock.config.model_type in MIXES_NEIGHBOURS
    pools_last = Target(stock).family.reads_padding
    stock, bare = encoder_of(stock), encoder_of(bare)
    short, long = tokens(60, 1)["input_ids"], tokens(90, 1)["input_ids"]
    long[0, -1] = long[0, 0]  # or it might pass for a separator
    with torch.no_grad():
        for parts in ((short, padding), (padding, short)):
            ids = torch.cat([torch.cat(parts, 1), long])
            mask = torch.stack(
                [torch.cat([torch.full_like(x[0], x is short) for x in parts]), long[0] * 0 + 1]
            )
            if parts[0] is short:
                alone = stock(input_ids=ids[:1, :64], attention_mask=mask[:1, :64])[0][:, :60]
            if parts[0] is short and pools_last:
                with pytest.raises(ValueError, match="is padded further"):
                    bare(input_ids=ids, attention_mask=mask)
                continue
            batch = bare(input_ids=ids, attention_mask=mask)[0]
            found = batch[:1, mask[0] == 1]
            if parts[0] is short or not mixes:
                assert distance([found], [alone]) < 1e-4
        # The long one is placed and attended to as if the short one weren't there.
        by_ends = {"global_attention_mask": ends(torch.ones_like(long))}
        assert distance([batch[1:]], bare(input_ids=long, **by_ends)[:1]) < 1e-4
        if not mixes:
            packed = bare(
                input_ids=torch.cat([long, short], 1), seq_idx=(torch.arange(150) >= 90)[None]
            )
            assert distance([packed[0][:, 90:]], [alone]) < 1e-4

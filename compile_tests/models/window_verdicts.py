"""What `attn_implementation="lfattn"` makes of every type in transformers that has a window.

The page's first table must say the same. A result that differs from eager's is an error.
"""

import contextlib
import functools
import pathlib
import re

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    masking_utils,
)
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

import lfattn
from compile_tests.models import verdicts
from compile_tests.models.window_cases import entry_for, inputs_for, model_for
from compile_tests.support.models import loud
from compile_tests.support.windowed import WINDOW, both, op_calls

FIELDS = ["types", "windowed layers", "output_attentions", "generate", "fullgraph"]
ON_THE_OP, NO_WINDOW = "On the op", "None"
NO_WEIGHTS, NO_REASON = "gives None", "for no known reason"
TOLERANCE = 1e-4
_MASK = r"sliding_window_\w*(mask|overlay)|create_chunked|chunked_(overlay|limited)"
_SETTING = r"sliding_window(s|_size)?|attention_(chunk|window)_size|local_attention(_window_len)?"
_BLANK = ["-"] * 3
_GENERATORS = {
    AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}

# Types that don't run alone, or not on text alone, by the relative that holds their windows.
_RELATIVES = {
    "blt": "blt_local_encoder",
    "diffusion_gemma": "diffusion_gemma_text",
    "gemma3n_text": "gemma3n",  # whose vision tower needs timm
    "nemotron_asr_streaming_encoder": "nemotron_asr_streaming",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_code2wav": "qwen3_omni_moe",
    "t5gemma": "t5_gemma_module",
    "t5gemma2": "t5gemma2_decoder t5gemma2_encoder t5gemma2_text",
    "voxtral_realtime_text": "voxtral_realtime",
}
# These have the setting, and build no mask from it.
_UNUSED_SETTING = [
    f"qwen3_omni_moe_{x}" for x in ("talker_code_predictor", "talker_text", "text", "thinker")
]
# Their default configs don't show the window, or they have no entry in transformers' list.
_HIDDEN = ["paligemma", "qwen3_omni_moe_code2wav"]
_STOCKS_WAY = {
    "deepseek_v4": "it allows only eager attention",
    "doge": "it turns the mask into a learned bias for each pair of tokens",
    "gemma4_audio": "it attends within blocks, with code of its own",
    "gemma4_(unified_)?assistant": "it reads one token at a time",
    "inkling.*": "it adds a position bias for each pair of tokens",
    "muse_glimmer_assistant": "a short block of queries attends to a longer context",
    "nemotron_asr_streaming_encoder": "it folds the mask into a position bias",
    "unlimited_ocr_text": "its window applies only to the tokens after the prompt",
}
# Its eager attention reads an additive mask as a boolean one, and so inverts it.
_EAGER_IS_WRONG = ["nemotron_asr_streaming_encoder"]
# These read padding that sees no key, to which eager gives the mean of all values, later ones too.
_EAGER_IS_WRONG += ["blt", "kolibri1_1"]
if not verdicts.IS_PAGES_RELEASE:
    _EAGER_IS_WRONG.append("gemma4_audio")  # likewise in transformers 5.10
_SAMPLE = """bart bert bloom clip_text_model codegen deberta-v2 deepseek_v3 deepseek_v32 distilbert
    falcon gemma gpt2 gpt_neox gptj llama minimax_m3_vl_text mpnet mpt olmoe opt phi roberta t5 vit
    whisper xglm"""
SAMPLE = _SAMPLE.split()


@functools.cache
def families():
    """The folders of transformers whose models build a sliding or chunked mask."""
    files = (pathlib.Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    return {x.parent.name for x in files if re.search(_MASK, x.read_text())}


def _sets_window(settings):
    return any(
        re.fullmatch(_SETTING, str(name)) or (isinstance(x, dict) and _sets_window(x))
        for name, x in settings.items()
    )


def _may_have_window(model_type):
    try:
        return _sets_window(transformers.CONFIG_MAPPING[model_type]().to_dict())
    except Exception:  # so that it must be accounted for
        return True


@functools.cache
def types():
    folders, known = families(), set(transformers.CONFIG_MAPPING.keys())
    related = {x for x in known if family(x) in folders}
    related -= {*" ".join(_RELATIVES.values()).split(), *_UNUSED_SETTING}
    hidden = {x for x in _HIDDEN if family(x) in folders}
    return sorted({x for x in related if _may_have_window(x)} | hidden | (known & set(SAMPLE)))


def family(model_type):
    return model_type_to_module_name(model_type.removesuffix("_code2wav"))


def _reference(model_type):
    torch.manual_seed(0)
    model = loud(model_for(model_type, "sdpa" if model_type in _EAGER_IS_WRONG else "eager"))
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # Mimi's codebooks, which start as zeros
            buffer.normal_()
    for name, parameter in model.named_parameters():
        if name.endswith("qk_norm.temp"):  # ZAYA's scale of its keys, at which 0 hides all scores
            torch.nn.init.ones_(parameter)
    return model


def _at_real_tokens(outputs, real):
    """The first output that has a gradient, and an encoder's beside its decoder's."""
    outputs = dict(enumerate(outputs)) if isinstance(outputs, tuple) else outputs
    first = next(x for x in outputs.values() if torch.is_tensor(x) and x.is_floating_point())
    found = [x for x in (first, outputs.get("encoder_last_hidden_state")) if x is not None]
    return torch.cat([(x[real] if x.shape[:2] == real.shape else x).flatten() for x in found])


def _distance(found, expected, least=0.0):
    return ((found - expected).norm() / expected.norm().clamp(min=least)).item()


def _assert_close(found, expected, what, least=1e-30):
    distance = _distance(found, expected, least)
    assert distance < TOLERANCE, f"{what}: {distance:.1e} from eager"


def _with_gradients(model, inputs, real):
    out = _at_real_tokens(model(**inputs), real)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
    return out.detach(), {
        name: x.grad for name, x in model.named_parameters() if x.grad is not None
    }


def _assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    # A gradient that is 0 in theory, as a key's bias has, consists of the others' rounding errors.
    least = 0.01 * max(x.norm() for x in expected.values())
    for name, gradient in expected.items():
        _assert_close(found[name], gradient, f"the gradient of {name}", least)


@contextlib.contextmanager
def _wider_windows():
    """Stock's masks show one more real key on the left. That changes none but a window's."""

    def wider(made, *args, **request):
        if (mask := made(*args, **request)) is None:
            return None
        is_bool = mask.dtype == torch.bool
        seen = mask if is_bool else mask == 0
        before = torch.nn.functional.pad(seen[..., 1:], (0, 1))
        return mask.masked_fill(before & seen.any(2, keepdim=True), is_bool)

    masks = masking_utils.AttentionMaskInterface
    stock = {"eager": masking_utils.eager_mask, "sdpa": masking_utils.sdpa_mask}
    for name, made in stock.items():
        masks.register(name, functools.partial(wider, made))
    try:
        yield
    finally:
        for name, made in stock.items():
            masks.register(name, made)


def _attentions(ours, eager, inputs, real):
    def weights(model):
        outputs = model(**inputs, output_attentions=True)
        names = [] if isinstance(outputs, tuple) else [x for x in outputs if "attentions" in x]
        found = [x for name in names for x in outputs[name]]
        return [x for x in found if x is not None]

    if not (expected := weights(eager)):
        return "-"
    try:
        found = weights(ours)
    except lfattn.UnsupportedModelError:
        return "raises"
    if not found:
        return NO_WEIGHTS
    assert len(found) == len(expected), "some layers' attention weights are missing"
    for pair in zip(found, expected, strict=True):
        if (pair[0].shape[0], pair[0].shape[2]) == real.shape:
            pair = [x.transpose(1, 2)[real] for x in pair]
        _assert_close(*pair, "attention weights")
    return "yes"


def _generation(model_type, inputs):
    auto = next((x for x, names in _GENERATORS.items() if model_type in names), None)
    if auto is None or "input_ids" not in inputs:
        return "-"
    ours, eager = both(model_type, auto)
    # Less padding than the window, or the last query would see no key and have no right answer.
    prompt = {name: inputs[name][:, 2:-16] for name in ("input_ids", "attention_mask")}

    def logits(model, cache):
        steps = model.generate(
            **prompt,
            max_new_tokens=3,
            min_new_tokens=3,
            do_sample=False,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(steps.logits)

    answer = "-"
    for cache, if_equal in [(None, "yes, with no static cache"), ("static", "yes")]:
        try:
            expected = logits(eager, cache)
        except Exception:
            break
        _assert_close(logits(ours, cache), expected, f"generate with cache {cache}")
        answer = if_equal
    return answer


def _fullgraph(model_type, ours, inputs, real, expected):
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend="eager")(**inputs)

    try:
        outputs = compiled(ours)
    except Exception as error:
        stock = model_for(model_type, None)
        try:
            compiled(stock)
        except Exception:
            return "no"
        raise AssertionError("stock compiles to one graph, and lfattn doesn't") from error
    _assert_close(_at_real_tokens(outputs, real), expected, "compiled outputs")
    return "yes"


class StockFails(Exception):
    """Our tiny config or input doesn't suit this release's model."""


def examine(model_type):
    """The type's row of the table."""
    try:
        eager = _reference(model_type)
        inputs, real = inputs_for(model_type, eager)
        expected, gradients = _with_gradients(eager, inputs, real)
        assert expected.isfinite().all()
    except Exception as error:
        raise StockFails(model_type) from error

    try:
        ours = model_for(model_type, "lfattn")
        ours.load_state_dict(eager.state_dict())
        with op_calls() as calls:
            found, our_gradients = _with_gradients(ours, inputs, real)
    except lfattn.UnsupportedModelError:
        return [model_type, "Raises `UnsupportedModelError`", *_BLANK]
    except KeyError as error:
        if error.args != ("lfattn",):
            raise
        return [model_type, "Raises `KeyError`: it has its own list of backends", *_BLANK]
    _assert_close(found, expected, "outputs")
    _assert_same_gradients(our_gradients, gradients)

    with torch.no_grad():
        with _wider_windows():
            widened = _at_real_tokens(eager(**inputs), real)
        has_window = _distance(widened, expected) > 10 * TOLERANCE
        if any(call.pattern.left <= WINDOW for call in calls):
            assert has_window, "a wrong window would go unnoticed"
            way = ON_THE_OP
        elif model_type in SAMPLE:
            assert not has_window
            way = NO_WINDOW
        else:
            way = f"Left to transformers: {entry_for(_STOCKS_WAY, model_type, NO_REASON)}"
        return [
            model_type,
            way,
            _attentions(ours, eager, inputs, real),
            _generation(model_type, inputs),
            "not tried"
            if way == NO_WINDOW
            else _fullgraph(model_type, ours, inputs, real, expected),
        ]


def documented():
    return {row[0]: row for row in verdicts.read_table(FIELDS)}

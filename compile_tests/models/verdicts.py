"""What `patch` makes of every encoder type in transformers. The page must say the same."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

import lfattn
from compile_tests.models import sweep, sweep_media
from compile_tests.support.internals import FAMILIES, REFUSED, DecoderError, Target, encoder_of
from compile_tests.support.models import TWO_WAY, builder, tiny, tiny_config
from compile_tests.support.tools import ROOT
from lfattn.core.nested import each

PAGE, APPENDIX = ROOT / "docs" / "models.md", ROOT / "docs" / "refused.md"
# The fields of a verdict. The page has a row for each set of answers, with its types at the end.
TEXT = ["types", "fullgraph", "global projections", "unpad", "shard_sequence"]
MEDIA = ["types", "input", "global tokens", "fullgraph"]
OTHERS = ["types", "reason"]
UNSEEN = "Not examined: it needs a further package, or has no small default config"
_GENERATORS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
} - {*FAMILIES, *REFUSED, *TWO_WAY}
_WRAPPERS = {"rag", "speech-encoder-decoder"}  # which go by the encoder that they are given
TYPES = sorted(set(transformers.CONFIG_MAPPING.keys()) - _GENERATORS - _WRAPPERS)
IS_PAGES_RELEASE = f"transformers {transformers.__version__}" in PAGE.read_text()
_MOST_WEIGHTS = 2e7
TABLE = r"(?m)((?:^\|.*\n)+)"


def verdict(model_type):
    """Its row if it is served, or else the reason. None for what is no encoder."""
    if (build := builder(model_type)) is None:
        return None
    otherwise = UNSEEN
    try:
        with torch.device("meta"):
            model = build(tiny_config(model_type))
        is_small = Target(model).model.num_parameters() < _MOST_WEIGHTS
    except lfattn.UnsupportedModelError as error:
        return _reason(error)
    except Exception:
        is_small = False
    try:
        if is_small:
            example = sweep_media.EXAMPLES.get(model_type, lambda: None)()
            is_text = Target(lfattn.patch(tiny(model_type), example=example)).family.text
    except lfattn.UnsupportedModelError as error:
        # A config that we shrank badly may make the stock model fail.
        if "can't be made up" not in str(error):
            return _reason(error)
        is_small, otherwise = False, _reason(error)
    if is_small:
        return [model_type, *(sweep if is_text else sweep_media).examine(model_type)]
    try:  # without weights, which is enough for most refusals
        with torch.device("meta"):
            model = build(transformers.CONFIG_MAPPING[model_type]()).eval()
        encoder_of(model).register_forward_pre_hook(
            lambda _, *given: each(lambda x: x.to("meta"), given), with_kwargs=True
        )
        lfattn.patch(model)
    except lfattn.UnsupportedModelError as error:
        if not re.search("failed on a short input|has no weights yet", str(error)):
            return _reason(error)
    except Exception:
        pass
    return otherwise


def _reason(error):
    reason = re.sub(
        r"its \w+ has no attention layers", "its encoder has no attention layers", str(error)
    )
    reason = (
        reason.partition("model: ")[2].rstrip(".").replace("lfattn has no row for it, and ", "")
    )
    return None if isinstance(error, DecoderError) else reason[0].upper() + reason[1:]


def header(fields):
    return f"| {' | '.join([*fields[1:], fields[0]])} |\n"


def page_of(fields):
    return APPENDIX if fields == OTHERS else PAGE


def read_table(fields):
    """The rows of the table with these fields, each with its type first."""
    tables = re.findall(TABLE, page_of(fields).read_text())
    (table,) = (x for x in tables if x.startswith(header(fields)))
    for line in table.splitlines()[2:]:
        *answers, types = (x.strip() for x in line.split("|")[1:-1])
        yield from ([name, *answers] for name in types.split(", "))


def documented():
    """As `verdict` gives them, by type."""
    served = {row[0]: row for fields in (TEXT, MEDIA) for row in read_table(fields)}
    return served | dict(read_table(OTHERS))

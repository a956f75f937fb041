"""What `patch` makes of every encoder type in transformers. `make models` writes the page."""

import collections
import concurrent.futures
import multiprocessing
import re
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import lfattn
from compile_tests.models import sweep, sweep_media
from compile_tests.support.models import TWO_WAY, builder, tiny, tiny_config
from compile_tests.support.tools import ROOT
from lfattn.core.nested import each
from lfattn.hf.families.table import FAMILIES, REFUSED
from lfattn.hf.patching.target import DecoderError, Target

PAGE = ROOT / "docs" / "models.md"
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
_TABLE = r"(?m)((?:^\|.*\n)+)"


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
        Target(model).encoder.register_forward_pre_hook(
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


def _header(fields):
    return f"| {' | '.join([*fields[1:], fields[0]])} |\n"


def read_table(fields):
    """The rows of the page's table with these fields, each with its type first."""
    (table,) = (x for x in re.findall(_TABLE, PAGE.read_text()) if x.startswith(_header(fields)))
    for line in table.splitlines()[2:]:
        *answers, types = (x.strip() for x in line.split("|")[1:-1])
        yield from ([name, *answers] for name in types.split(", "))


def documented():
    """As `verdict` gives them, by type."""
    served = {row[0]: row for fields in (TEXT, MEDIA) for row in read_table(fields)}
    return served | dict(read_table(OTHERS))


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)


def _quietly(model_type):
    print(model_type, file=sys.stderr)
    quieten()
    torch.manual_seed(0)
    return verdict(model_type)


def write_table(fields, rows, rank=lambda answers: UNSEEN in answers):
    """One line for all the types that have the same answers: by rank, then the commonest first."""
    groups = collections.defaultdict(list)
    for model_type, *answers in rows:
        groups[tuple(answers)].append(model_type)
    order = sorted(groups, key=lambda x: (rank(x), -len(groups[x]), x))
    lines = [["---"] * len(fields), *([*x, ", ".join(groups[x])] for x in order)]
    table = _header(fields) + "".join(f"| {' | '.join(line)} |\n" for line in lines)
    parts = re.split(_TABLE, PAGE.read_text())
    PAGE.write_text("".join(table if x.startswith(_header(fields)) else x for x in parts))


def write(verdicts):
    rows = [x if isinstance(x, list) else [name, x] for name, x in verdicts.items() if x]
    for fields in (TEXT, MEDIA, OTHERS):
        write_table(fields, [row for row in rows if len(row) == len(fields)])


def main():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        write(dict(zip(TYPES, pool.map(_quietly, TYPES), strict=True)))


if __name__ == "__main__":
    main()

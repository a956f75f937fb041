"""Save a copy of a Hugging Face encoder that reads documents of any length."""

import argparse
import importlib.util
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

_OPTIONS = (
    "max_length",
    "trained_length",
    "overlap",
    "balance",
    "window",
    "global_tokens",
    "global_projections",
    "unpad",
    "pooling",
)
_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_ONNX = "model.onnx"
_SENTENCE_CONFIG = "config_sentence_transformers.json"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: lfattn convert dslim/bert-base-NER long-ner"
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--onnx", action="store_true", help="also write model.onnx")
    add = parser.add_argument_group(
        "options of lfattn.patch",
        "You need no option to read long documents. A model that is already converted keeps "
        "the settings that you leave out. The manual's page on patching explains each.",
    ).add_argument
    add("--max-length", type=_length, help="a number grows the position table (default: any)")
    add("--trained-length", type=int, help="the longest input that the model was trained on")
    add("--overlap", type=int, help="how many tokens are read twice where positions start again")
    add(
        "--balance",
        action=argparse.BooleanOptionalAction,
        help="keep all, or none, of a question's trained share of attention (rankers keep half)",
    )
    add("--window", type=int, help="how many neighbours a token sees, in short inputs too")
    add(
        "--global-tokens",
        choices=("ends", "first", "question", "first_text", "none"),
        help="the tokens that see, and are seen by, all others",
    )
    flag: dict[str, Any] = {"action": "store_true", "default": None}
    add("--global-projections", **flag, help="give global tokens weights of their own")
    add("--unpad", **flag, help="skip padding in training too")
    add("--pooling", choices=("first", "mean"), help="which tokens a new classifier reads")


def _length(given: str) -> int | str:
    if given != "any" and not given.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{given!r} is neither a number nor any")
    return given if given == "any" else int(given)


def run(options: argparse.Namespace) -> None:
    from safetensors import SafetensorError

    from lfattn.hf import pretrained
    from lfattn.hf.storage import staging

    out, is_new = options.out, not options.out.exists()
    if out.is_file() or any(not x.name.startswith(staging.PREFIX) for x in out.glob("*")):
        raise ValueError(f"{out} exists, and would be overwritten. Name a new folder.")
    if options.onnx and importlib.util.find_spec("onnxscript") is None:
        raise ValueError("--onnx needs torch's exporter. Run pip install onnx onnxscript.")
    pretrained.check_folder(options.model)
    try:
        with staging.staged(out) as stage:
            report = _convert(options, stage)
    except SafetensorError as error:
        raise OSError(f"The weights could not be written to {out}: {error}") from error
    finally:
        if is_new and out.exists() and not any(out.iterdir()):
            out.rmdir()
    print(report)


def _convert(options: argparse.Namespace, stage: Path) -> str:
    import transformers

    from lfattn import hf
    from lfattn.hf import exporting
    from lfattn.tools import checkpoint, weights

    # Its report of unused weights would mislead, since those are copied too.
    transformers.logging.set_verbosity_error()
    source, inner = options.model, _copy_sentence_modules(options.model, stage)
    where = {"subfolder": inner or ""}
    if Path(source).is_dir():  # which names any damage
        source, where = str(Path(source, inner or "")), {"subfolder": ""}
        checkpoint.weights(Path(source))
    config = transformers.AutoConfig.from_pretrained(source, **where)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **where)
    # The class that it was saved from, so that its head is kept.
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        print("Its class is not one of transformers', so its head is kept as weights alone.")
    kind: Any = getattr(transformers, name, transformers.AutoModel)
    model, loading = kind.from_pretrained(source, output_loading_info=True, **where)
    with tempfile.TemporaryDirectory(dir=stage) as scratch:
        others = weights.left_out(model, source, where["subfolder"], Path(scratch))

    given = {name: x for name in _OPTIONS if (x := getattr(options, name)) is not None}
    hf.patch(_sentence_part(model, tokenizer, stage, inner), tokenizer=tokenizer, **given)
    folder, missing = stage / (inner or ""), loading["missing_keys"]
    model.save_pretrained(folder, state_dict=weights.trained(model, missing) | others)
    tokenizer.save_pretrained(folder)
    for path in (folder / _LIMITS, stage / _SENTENCE_CONFIG):
        _raise_limits(path, tokenizer.model_max_length)

    loader = "from_pretrained or pipeline" if inner is None else "Sentence Transformers"
    report = (
        f"{hf.describe(model)}\n\nSaved to {options.out}. "
        f"To load it, import lfattn and then use {loader} as usual."
    )
    if options.onnx:
        pooling = None if inner is None else _pooling(stage)
        has_pooler = not any("pooler." in name for name in missing)
        signature = exporting.to_onnx(model, tokenizer, stage / _ONNX, pooling, has_pooler)
        report += f"\n{options.out / _ONNX} {signature}."
    return report


def _sentence_part(model: nn.Module, tokenizer: Any, stage: Path, inner: str | None) -> nn.Module:
    """A stand-in for a sentence model's first module, whose limit says what stays stock."""
    from lfattn.tools import checkpoint

    if inner is None:
        return model
    path, holder = stage / inner / _LIMITS, nn.ModuleList([model])
    limit = (checkpoint.read(path) if path.exists() else {}).get("max_seq_length")
    tokenizer.model_max_length = limit or tokenizer.model_max_length
    vars(holder).update(max_seq_length=limit, tokenizer=tokenizer)
    return holder


def _raise_limits(path: Path, length: int) -> None:
    """Those in a Sentence Transformers model's own settings."""
    from lfattn.core.checks import MAX_LENGTH
    from lfattn.hf.limits.holders import changed_limits
    from lfattn.tools import checkpoint

    settings = checkpoint.read(path) if path.exists() else {}
    limits = changed_limits(settings, lambda _: min(length, MAX_LENGTH))
    if limits := limits | ({"max_seq_length": length} if "max_seq_length" in settings else {}):
        path.write_text(json.dumps(settings | limits, indent=2))


def _copy_sentence_modules(source: str, out: Path) -> str | None:
    """For a Sentence Transformers model, all but its encoder. Returns the encoder's subfolder."""
    from huggingface_hub import snapshot_download

    from lfattn.tools import checkpoint

    def fetched(*names: str) -> Path:
        is_local = Path(source).is_dir()
        return Path(source if is_local else snapshot_download(source, allow_patterns=[*names]))

    # With config.json, so that the Hub's client never complains that no file matched.
    if not (listing := fetched(_MODULES, "config.json") / _MODULES).exists():
        return None
    modules = checkpoint.sentence_modules(listing)
    encoders = [path for kind, path in modules if kind.endswith("Transformer")]
    if len(encoders) != 1:
        raise ValueError(
            f"{listing} names {len(encoders)} transformers, and this command converts one. Load it "
            "with SentenceTransformer, then call lfattn.patch and save it."
        )
    others = [path for _, path in modules if path and path not in encoders]
    files = [_MODULES, _SENTENCE_CONFIG, Path(encoders[0], _LIMITS).as_posix()]
    folder = fetched(*files, *(f"{name}/*" for name in others))
    for name in (*files, *others):
        if not (out / name).resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{listing} names {name!r}, which lies outside the model's folder.")
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).is_dir():
            shutil.copytree(folder / name, out / name, copy_function=shutil.copyfile)
        elif (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
    return encoders[0]


def _pooling(folder: Path) -> nn.Module | None:
    """What makes the sentence's vector from the tokens'. None for a reranker or the like."""
    from lfattn.tools import checkpoint

    settings = (
        checkpoint.read(folder / _SENTENCE_CONFIG) if (folder / _SENTENCE_CONFIG).exists() else {}
    )
    if settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        return None
    if importlib.util.find_spec("sentence_transformers") is None:
        raise ValueError(
            "--onnx needs this model's pooling. Run pip install sentence-transformers."
        )
    from sentence_transformers import SentenceTransformer

    _, *later = SentenceTransformer(str(folder), device="cpu")
    return nn.Sequential(*later)

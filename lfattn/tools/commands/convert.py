"""Write a long version of a Hugging Face encoder, with its tokenizer."""

import argparse
import importlib.util
import json
import shutil
from pathlib import Path

_OPTIONS = (
    "max_length",
    "trained_length",
    "window",
    "global_tokens",
    "global_projections",
    "unpad",
)
_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_ONNX = "model.onnx"
_SENTENCE_FILES = (_MODULES, _LIMITS, "config_sentence_transformers.json")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A model that is already converted keeps the settings that you leave out."
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--max-length", type=int, help="default: 4096")
    parser.add_argument("--trained-length", type=int, help="the longest input it was trained on")
    parser.add_argument(
        "--window", type=int, help="default: 512, or less for a short trained length"
    )
    parser.add_argument("--global-tokens", choices=("ends", "first", "question", "none"))
    parser.add_argument("--global-projections", action="store_true", default=None)
    parser.add_argument(
        "--unpad", action="store_true", default=None, help="skip padding in its layers"
    )
    parser.add_argument("--onnx", action="store_true", help="also write model.onnx")


def run(options: argparse.Namespace) -> None:
    import transformers
    from safetensors import SafetensorError

    from lfattn import hf
    from lfattn.hf import exporting
    from lfattn.hf.runtime.settings import PATTERN_OPTIONS
    from lfattn.hf.storage import loading, staging

    if options.out.is_file() or any(
        not x.name.startswith(staging.PREFIX) for x in options.out.glob("*")
    ):
        raise ValueError(f"{options.out} exists, and would be overwritten. Name a new folder.")
    if options.onnx and importlib.util.find_spec("onnxscript") is None:
        raise ValueError("--onnx needs torch's exporter. Run pip install onnx onnxscript.")
    loading.check_folder(options.model)
    config = transformers.AutoConfig.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # The class that it was saved from, so that its head is kept.
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        print("Its class is not one of transformers', so only the encoder is kept, with no head.")
    model = getattr(transformers, name, transformers.AutoModel).from_pretrained(options.model)
    given = {name: x for name in _OPTIONS if (x := getattr(options, name)) is not None}
    before = hf.describe(model)
    if before.full_length and not given.keys().isdisjoint(PATTERN_OPTIONS):
        given = {"window": before.layers[0].window, "global_tokens": "question"} | given
    hf.patch(model, tokenizer=tokenizer, **{**before.options, **given})
    try:
        with staging.staged(options.out) as stage:
            has_pooling = _copy_sentence_modules(options.model, stage, tokenizer.model_max_length)
            model.save_pretrained(stage)
            tokenizer.save_pretrained(stage)
            if options.onnx:
                signature = exporting.to_onnx(model, tokenizer, stage / _ONNX)
    except SafetensorError as error:
        raise OSError(f"The weights could not be written to {options.out}: {error}") from error
    loader = "import lfattn, then SentenceTransformer" if has_pooling else "lfattn.from_pretrained"
    print(f"{hf.describe(model)}\n\nLoad it with {loader}({str(options.out)!r}).")
    if options.onnx:
        print(f"{options.out / _ONNX} {signature}.{' It does no pooling.' * has_pooling}")


def _copy_sentence_modules(source: str, out: Path, length: int) -> bool:
    """Whether it is a Sentence Transformers model, whose pooling lies in files of its own."""
    from huggingface_hub import snapshot_download
    from transformers.utils.hub import cached_file

    listing = cached_file(source, _MODULES, _raise_exceptions_for_missing_entries=False)
    if listing is None:
        return False
    folder = Path(listing).parent
    modules = [x["path"] for x in json.loads(Path(listing).read_bytes()) if x["path"]]
    if not Path(source).is_dir():
        wanted = [*_SENTENCE_FILES, *(f"{name}/*" for name in modules)]
        folder = Path(snapshot_download(source, allow_patterns=wanted))
    for name in (*_SENTENCE_FILES, *modules):
        if not (out / name).resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{listing} names {name!r}, which lies outside the model's folder.")
        if (folder / name).is_dir():
            shutil.copytree(folder / name, out / name, copy_function=shutil.copyfile)
        elif (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
    if (out / _LIMITS).exists():
        limits = json.loads((out / _LIMITS).read_bytes())
        if "max_seq_length" in limits:
            (out / _LIMITS).write_text(json.dumps(limits | {"max_seq_length": length}, indent=2))
    return True

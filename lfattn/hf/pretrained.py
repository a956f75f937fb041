"""`from_pretrained`: picks the library's own loader for a folder."""

import importlib
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils.peft_utils import find_adapter_config_file

from lfattn.hf.state.patched import patched_encoders
from lfattn.hf.storage import staging
from lfattn.hf.storage.loading import hub_options, is_ours


def from_pretrained(
    path: str | os.PathLike[str], *, model_class: type | None = None, **options: Any
) -> Any:
    """Load a saved, patched model, or a PEFT adapter that was trained on one.

    Args:
        path: a folder or a name on the Hub.
        model_class: a model class or an `AutoModelFor...` class, to load the encoder under another
            head, or `SentenceTransformer`. By default, the class that the model was saved from.
        options: passed to that class's `from_pretrained`.
    """
    check_folder(path)
    hub = hub_options(options)
    staging.finish_if_killed(path, hub.get("subfolder"))
    if model_class is not None and _is_sentence_model(model_class):
        return _if_patched(path, model_class(os.fspath(path), **options))
    if find_adapter_config_file(os.fspath(path), **hub) is not None:
        loader: Any = model_class or _adapter_class(os.fspath(path), **hub)
        return _if_patched(path, loader.from_pretrained(os.fspath(path), **options))
    trust = {name: x for name, x in options.items() if name == "trust_remote_code"}
    config = AutoConfig.from_pretrained(path, **hub, **trust)
    if not is_ours(config):
        raise _not_patched(path)
    return class_for(config, model_class).from_pretrained(path, **options)


def check_folder(path: str | os.PathLike[str]) -> None:
    """transformers takes a mistyped folder for a name on the Hub, and complains of its form."""
    is_path = not isinstance(path, str) or path.startswith((".", "~", os.sep))
    if is_path and not Path(path).is_dir():
        raise FileNotFoundError(f"There is no folder {path}. Give one that save_pretrained wrote.")


def class_for(config: PreTrainedConfig, wanted: object = None) -> type[PreTrainedModel]:
    """Anything with the `from_pretrained` of the class that is `wanted`, or that was saved."""
    name = (config.architectures or ["?"])[0]
    remote = {
        x.rpartition(".")[2]: auto
        for auto, x in getattr(config, "auto_map", {}).items()
        if isinstance(x, str)
    }
    if wanted is None:
        wanted = getattr(transformers, remote.get(name, name), None)
        if wanted is None:
            raise ValueError(
                f"The checkpoint was saved from {name}, which is not a class of transformers. "
                "Pass that class as model_class=."
            )
    if isinstance(wanted, type) and hasattr(wanted, "from_config"):
        return wanted  # an auto class, which says so itself if it has no head for this type
    if not (isinstance(wanted, type) and issubclass(wanted, PreTrainedModel)):
        raise TypeError(f"model_class must be a class, such as AutoModel, got {wanted!r}.")
    kind = getattr(wanted.config_class, "model_type", config.model_type)
    if kind != config.model_type and not getattr(config, "sub_configs", None):
        raise ValueError(
            f"model_class={wanted.__name__} is for {kind!r} models, and the checkpoint is of a "
            f"{config.model_type!r} one. Pass an AutoModelFor... class."
        )
    return wanted


def _adapter_class(path: str, **hub: Any) -> Any:
    """The `AutoPeftModel...` class for its task."""
    peft = importlib.import_module("peft")
    task = peft.PeftConfig.from_pretrained(path, **hub).task_type
    kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task or "", peft.PeftModel)
    return getattr(peft, f"Auto{kind.__name__}")


def _is_sentence_model(cls: object) -> bool:
    bases = getattr(cls, "__mro__", ())
    return any(base.__module__.startswith("sentence_transformers") for base in bases)


def _if_patched(path: object, loaded: Any) -> Any:
    if not patched_encoders(loaded[0] if isinstance(loaded, tuple) else loaded):
        raise _not_patched(path)
    return loaded


def _not_patched(path: object) -> ValueError:
    return ValueError(
        f'{path} has no "lfattn" entry in its config.json, so it was not saved patched. '
        "Load it with transformers, then call lfattn.patch(model)."
    )

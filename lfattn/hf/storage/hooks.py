"""The places that every way to build or save a transformers model must pass.

Its extension points go by model type, and so can't tell a patched BERT from a stock one.
"""

import functools

from transformers import PreTrainedConfig, PreTrainedModel

from lfattn.core.on_import import on_import
from lfattn.hf.limits import encoding, pipelines
from lfattn.hf.patching import entries
from lfattn.hf.state.patched import patched_encoders
from lfattn.hf.storage import loading, saving
from lfattn.hf.storage.adapter_patches import listed
from lfattn.hf.surgery import subclass
from lfattn.hf.surgery.wrapping import wrapped


@functools.cache
def install() -> None:
    save = wrapped(PreTrainedModel.save_pretrained, _is_patched, saving.save, "save_directory")
    to_dict = wrapped(PreTrainedConfig.to_dict, lambda x, _: entries.KEY in vars(x), saving.to_dict)
    for owner, name, member in (
        (PreTrainedModel, "__new__", staticmethod(_new)),
        (PreTrainedModel, "save_pretrained", save),
        (PreTrainedConfig, "to_dict", to_dict),
        (PreTrainedConfig, entries.KEY, entries.ATTRIBUTE),
    ):
        setattr(owner, name, member)
    encoding.watch()
    on_import(pipelines.MODULE, pipelines.watch)


def _is_patched(model: PreTrainedModel, _: object) -> bool:
    return hasattr(model.config, entries.KEY) or bool(patched_encoders(model) or listed(model))


def _new(cls: type[PreTrainedModel], *args: object, **kwargs: object) -> PreTrainedModel:
    config = args[0] if args else kwargs.get("config")
    if loading.is_ours(config) or (config is not None and subclass.stock_class(cls) is not cls):
        cls = loading.builder(cls)
    following = super(PreTrainedModel, cls).__new__
    return following(cls) if following is object.__new__ else following(cls, *args, **kwargs)

"""Everything that knows about transformers. It computes no attention itself."""

# Importing this calls `storage.hooks`, which must not find the modules below half loaded.
import transformers.modeling_utils  # noqa: F401

from lfattn.hf.api import patch, unpatch
from lfattn.hf.backend_description import BackendLayer
from lfattn.hf.collating import Collator, question_mask
from lfattn.hf.description import Description, LayerDescription, describe
from lfattn.hf.pickling import restore
from lfattn.hf.pretrained import from_pretrained
from lfattn.hf.sharding import shard_sequence
from lfattn.hf.storage import pickles
from lfattn.hf.storage.stub import SavedConfig

__all__ = [
    "BackendLayer",
    "Collator",
    "Description",
    "LayerDescription",
    "SavedConfig",
    "describe",
    "from_pretrained",
    "patch",
    "question_mask",
    "restore",
    "shard_sequence",
    "unpatch",
]

pickles.install()

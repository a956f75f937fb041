"""An encoder as the Hub's remote models write them: its own code, under a built-in type's name."""

import torch
from torch import nn
from transformers import MPNetConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class RemoteConfig(MPNetConfig):
    model_type = "mpnet"


def eager(module, query, key, value, mask, **_):
    return nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2), None


class Mixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.project = config, nn.Linear(32, 96)

    def forward(self, hidden, mask):
        parts = self.project(hidden).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        return hidden + attend(self, *parts, mask)[0].flatten(2)


class RemoteModel(PreTrainedModel):
    config_class = RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = nn.Embedding(100, 32)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, 32)
        self.mixers = nn.ModuleList(Mixer(config) for _ in range(2))
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        hidden = self.words(input_ids) + self.position_embeddings(torch.arange(input_ids.shape[1]))
        mask = None if attention_mask is None else attention_mask[:, None, None].bool()
        for mixer in self.mixers:
            hidden = mixer(hidden, mask)
        return BaseModelOutput(last_hidden_state=hidden)

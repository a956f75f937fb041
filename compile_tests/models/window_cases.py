"""A tiny model and a long padded input for each type in the census of windows."""

import importlib
import inspect
import re

import torch
import transformers

from compile_tests.support.models import VOCABULARY, builder, class_of, shrunk
from compile_tests.support.windowed import LONG, WINDOW, windowed_config


def entry_for(by_pattern, model_type, default=None):
    return next((x for name, x in by_pattern.items() if re.fullmatch(name, model_type)), default)


class _Atoms(torch.nn.Module):
    """ESMFold2's atom encoder. The whole model is a sampler, and too large."""

    def __init__(self, implementation):
        super().__init__()
        code = importlib.import_module("transformers.models.esmfold2.modeling_esmfold2")
        self.config = transformers.EsmFold2Config(sliding_window=2 * WINDOW)
        self.config._attn_implementation = implementation or "sdpa"
        self.encoder = code.EsmFold2AtomEncoder(self.config, self.config.atom_encoder)

    def forward(self, inputs_embeds, attention_mask, **_):
        atoms, real = inputs_embeds, attention_mask.bool()
        tokens = torch.arange(LONG).expand(2, -1)
        mask = self.encoder.build_attention_mask(real, atoms)
        turns = self.encoder.rotary_emb(atoms[..., :3], tokens, dtype=atoms.dtype)
        return self.encoder(atoms, atoms, mask, turns, real, tokens, LONG)


def model_for(model_type, implementation):
    if model_type == "esmfold2":
        return _Atoms(implementation).eval()
    if model_type == "qwen3_omni_moe_code2wav":
        whole = transformers.Qwen3OmniMoeCode2Wav
        settings = shrunk(whole.config_class(), None) | {"decoder_dim": 32, "codebook_size": 8}
        config = whole.config_class(**settings | {"layer_scale_initial_scale": 1.0})
        return whole._from_config(config, attn_implementation=implementation).pre_transformer.eval()
    is_hidden = model_type == "voxtral_realtime_text"  # `AutoModel` can't find its class
    build = class_of(model_type)._from_config if is_hidden else builder(model_type)
    return build(windowed_config(model_type), attn_implementation=implementation).eval()


def inputs_for(model_type, model):
    """Two examples, of about `LONG` tokens. If it takes a mask, each has padding at one end."""
    config, names = model.config, list(inspect.signature(model.forward).parameters)
    real = torch.ones(2, LONG, dtype=torch.long)
    real[0, -19:] = real[1, :13] = 0
    ids = torch.randint(7, VOCABULARY, real.shape)

    def frames(width):
        return torch.randn(2, LONG, width)

    def text():
        is_pair = "decoder_input_ids" in names
        second = {"decoder_input_ids": ids.flip(1), "decoder_attention_mask": real}
        return {"input_ids": ids, "attention_mask": real} | (second if is_pair else {})

    def embedded(width):
        return {"inputs_embeds": frames(width), "attention_mask": real}

    def sound():
        return {"input_values": torch.randn(2, 1, 2 * LONG)}

    def moonshine():
        samples = real.repeat_interleave(320, 1)
        return {"input_values": torch.randn(samples.shape), "attention_mask": samples}

    def subsampled(factor, width):
        mask = real.repeat_interleave(factor, 1)
        return {"input_features": torch.randn(*mask.shape, width), "attention_mask": mask.bool()}

    def assistant():
        layers = zip(config.text_config.layer_types, model.model.layers, strict=True)
        heads = 4 // model.model.layers[0].self_attn.num_key_value_groups
        states = {
            kind: tuple(torch.randn(2, 2, heads, LONG, x.self_attn.head_dim)) for kind, x in layers
        }
        return {
            "inputs_embeds": torch.randn(2, 1, 2 * config.backbone_hidden_size),
            "attention_mask": real.roll(16, 1),  # so that the query sees a real key
            "position_ids": torch.full((2, 1), LONG),
            "shared_kv_states": states,
        }

    makers = {
        "blt": lambda: text() | {"use_cache": False},
        "diffusion_gemma": lambda: (
            text()
            | {
                "decoder_input_ids": ids[:, :16],
                "decoder_attention_mask": torch.nn.functional.pad(real, (0, 16), value=1),
            }
        ),
        "esmfold2": lambda: embedded(config.atom_encoder.hidden_size),
        "gemma4_audio": lambda: subsampled(4, 8),
        "gemma4_(unified_)?assistant": assistant,
        "liquid_codec_decoder": lambda: {"latents": frames(8).mT, "latents_mask": real},
        "liquid_codec(_encoder)?": lambda: {
            "input_features": torch.randn(2, 27, 4 * LONG),
            "input_features_mask": real.repeat_interleave(4, 1),
        },
        "(mimi|pocket_tts_audio_tokenizer)(_encoder)?": sound,
        "(mimi|pocket_tts_audio_tokenizer)_decoder": lambda: {
            names[0]: torch.randn(2, 32, LONG // 2)
        },
        "moonshine_streaming": lambda: moonshine() | {"decoder_input_ids": ids[:, :20]},
        "moonshine_streaming_encoder": moonshine,
        "muse_glimmer_assistant": lambda: {
            "noise_embeds": frames(32)[:, :16],
            "context_hidden_states": frames(32 * len(config.target_layer_ids))[:, 26:],
            "attention_mask": real[:, 10:],  # so that each query sees a real key
        },
        "nemotron_asr_streaming_encoder": lambda: subsampled(
            config.subsampling_factor, config.num_mel_bins
        ),
        "qwen3_omni_moe_code2wav": lambda: embedded(config.hidden_size),
        "vit": lambda: {"pixel_values": torch.randn(2, 3, 24, 24)},
        "voxtral_realtime_encoder": lambda: {
            "input_features": torch.randn(2, config.num_mel_bins, 2 * LONG),
            "attention_mask": real,
        },
        "voxtral_realtime_text": lambda: text() | {"t_cond": torch.randn(1, 1, 32)},
        "whisper": lambda: {
            "input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions),
            "decoder_input_ids": ids[:, :40],
        },
    }
    inputs = entry_for(makers, model_type, text)()
    if model_type.startswith("moonshine"):  # it only counts the real samples
        real = real.sort(descending=True).values
    return inputs, real.bool()

"""Tiny Hugging Face models with random weights, large enough that broken attention shows."""

import importlib

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCABULARY = 100
_SIZES = {
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size t2u_vocab_size
        vocab_size_per_layer_input""",
    66: "max_position_embeddings max_encoder_position_embeddings max_decoder_position_embeddings",
    48: """intermediate_size hidden_dim d_ff d_inner feed_forward_size encoder_ffn_dim
        decoder_ffn_dim moe_intermediate_size ffn_dim""",
    32: """hidden_size d_model dim emb_dim embedding_size pooler_hidden_size input_embedding_size
        output_embedding_size true_hidden_size intra_bottleneck_size d_latents
        output_hidden_size pred_hidden_size""",
    16: """entity_vocab_size entity_emb_size shape_vocab_size pronunciation_vocab_size
        embedding_rank""",
    8: """head_dim d_kv d_head attention_head_size attention_window local_attention sliding_window
        num_latents num_conv_pos_embeddings subsampling_conv_channels conv_channels
        hidden_size_per_layer_input global_head_dim""",
    4: """num_attention_heads num_heads n_heads n_head encoder_attention_heads num_experts
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_local_experts local_radius patch_size pred_num_attention_heads""",
    2: """num_hidden_layers num_layers n_layers n_layer encoder_layers decoder_layers
        num_encoder_layers num_decoder_layers num_self_attends_per_block depth num_frames
        frames_per_clip pred_num_hidden_layers num_conv_pos_embedding_groups num_experts_per_tok""",
    24: "image_size crop_size",
    0.0: "encoder_layerdrop decoder_layerdrop layerdrop",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DISENTANGLED = {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "max_relative_positions": 16,
}
_CLIP = {"max_source_positions": 40}
_ROTARY = {"is_causal": False}
_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
# Decoders' architectures, set to look both ways.
TWO_WAY = {
    **dict.fromkeys(["gemma", "llama", "mistral", "phi3", "qwen3", "qwen3_moe"], _ROTARY),
    "gemma2": _ROTARY | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _BOTH_KINDS | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 8},
    "gemma3n_text": _ROTARY
    | {
        "num_kv_shared_layers": 0,
        "intermediate_size": [48, 48],
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "gemma4_text": {"use_bidirectional_attention": "all"},
    "qwen2": _ROTARY | _BOTH_KINDS | {"use_sliding_window": True},
}
_SPECIAL = TWO_WAY | {
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "bros": {"hidden_size": 128},
    "canine": {"num_hash_buckets": 64},
    "deberta": _DISENTANGLED,
    "deberta-v2": _DISENTANGLED
    | {
        "max_relative_positions": -1,  # as in the real ones: it follows the position table's size
        "position_buckets": 8,
        "share_att_key": True,
        "position_biased_input": False,
        "conv_kernel_size": 3,
    },
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 4},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": 8},
    "lilt": {"hidden_size": 48},
    "mobilebert": {"normalization_type": "layer_norm"},  # or our large weights would overflow
    "neomme": {"head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"]},
    "switch_transformers": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "expert_capacity": 1000,  # or packed documents would compete for it, by chance
    },
    "whisper": {"max_source_positions": 40, "suppress_tokens": None, "begin_suppress_tokens": None},
    "audio-spectrogram-transformer": {
        "max_length": 24,
        "num_mel_bins": 24,
        "time_stride": 4,
        "frequency_stride": 4,
    },
    "dinov2_with_registers": {"num_register_tokens": 3},
    "dinov3_vit": {"num_register_tokens": 3},
    "granite_speech5_encoder": {"context_size": 16},
    "patchtst": {
        "context_length": 160,
        "patch_length": 4,
        "patch_stride": 4,
        "num_input_channels": 3,
        "use_cls_token": True,
    },
    "sam3_vit_model": {"window_size": 3, "global_attn_indexes": [1]},
    "vivit": {"tubelet_size": [2, 4, 4]},
    "yolos": {"num_detection_tokens": 5},
    "vit_mae": {"mask_ratio": 0.25},
    "wavlm": {"num_buckets": 16, "max_bucket_distance": 12},
    "wav2vec2-bert": {"left_max_position_embeddings": 6, "right_max_position_embeddings": 1},
    **dict.fromkeys(["audioflamingo3_encoder", "moss_transcribe_diarize_audio"], _CLIP),
    **dict.fromkeys(["qwen2_audio_encoder", "voxtral_encoder"], _CLIP),
    "xmod": {"default_language": "en_XX"},
}


def shrunk(default, special):
    """Small settings for a config. `special` has more for the types within it."""
    settings, known = {}, default.to_dict()
    for name, value in known.items():
        if isinstance(inner := vars(default).get(name), PreTrainedConfig):
            settings[name] = type(inner)(**shrunk(inner, special) | special(inner))
        elif name in _SMALL and type(value) in (int, float):
            settings[name] = _SMALL[name]
        elif name in ("image_size", "patch_size") and type(value) in (list, tuple):
            settings[name] = [_SMALL[name]] * len(value)
        elif name == "conv_dim":
            settings[name] = [8] * len(value)
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value > 6:
            settings[name] = 0 if name.startswith("pad") else 6 - len(settings) % 4
    if known.get("num_key_value_heads"):
        settings["num_key_value_heads"] = (
            2 if known["num_key_value_heads"] < known["num_attention_heads"] else 4
        )
    if known.get("layer_types"):  # one layer of each kind
        settings["layer_types"] = (list(dict.fromkeys(known["layer_types"])) * 2)[:2]
    return settings


def _special(config):
    return _SPECIAL.get(config.model_type, {})


def tiny_config(model_type, **changes):
    if model_type == "encoder-decoder":
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
            tiny_config("bert"), tiny_config("bert")
        )
    kind = CONFIG_MAPPING[model_type]
    return kind(**shrunk(kind(), _special) | _SPECIAL.get(model_type, {}) | changes)


def class_of(model_type):
    """The class for a type that `AutoModel` doesn't build. None if it is only a config."""
    kind = CONFIG_MAPPING[model_type]
    for names in (
        modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ):
        if model_type in names:
            return getattr(transformers, names[model_type])
    try:
        code = importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    except ImportError:
        return None
    found = [
        x
        for name, x in vars(code).items()
        if isinstance(x, type) and getattr(x, "config_class", None) is kind
        if "pretrained" not in name.lower() and x.__module__ == code.__name__
    ]
    return min(found, key=lambda x: not x.__name__.endswith("Model"), default=None)


def builder(model_type):
    if model_type in modeling_auto.MODEL_MAPPING_NAMES and "seamless" not in model_type:
        return AutoModel.from_config
    return getattr(class_of(model_type), "_from_config", None)


def tiny(model_type, auto=None, implementation=None, **changes):
    build = builder(model_type) if auto is None else auto.from_config
    torch.manual_seed(0)
    return loud(build(tiny_config(model_type, **changes), attn_implementation=implementation))


def loud(model):
    """With weights so large that attention is far from uniform."""
    model.eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (parameter.dim() > 1 or name.endswith(("sinks", "_bias"))):
            torch.nn.init.normal_(parameter, std=0.25)
    return model


def tokens(length=40, batch=2):
    """A batch whose last example ends in padding."""
    ids = torch.randint(7, VOCABULARY, (batch, length))
    mask = torch.ones_like(ids)
    mask[-1, -7:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def pair_mask(real, reach, is_global):
    """The (B, 1, N, N) additive mask under which a stock model should equal a patched one."""
    position = torch.arange(real.shape[1])
    band = (position[:, None] - position).abs() <= reach
    seen = (band | is_global[:, :, None] | is_global[:, None, :]) & real[:, None, :].bool()
    return torch.where(seen, 0.0, -1e9)[:, None]


def ends(real):
    count = real.cumsum(1)
    return real.bool() & ((count == 1) | (count == count[:, -1:]))


def word_tokenizer(**options):
    """BERT's, for the words w0 to w94."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(95))]
    return transformers.BertTokenizer(vocab={x: at for at, x in enumerate(words)}, **options)


def words(count, start=0):
    return " ".join(f"w{(start + 7 * i) % 95}" for i in range(count))


def saved(model, folder):
    """With the word tokenizer."""
    model.save_pretrained(folder)
    word_tokenizer(model_max_length=model.config.max_position_embeddings).save_pretrained(folder)
    return str(folder)

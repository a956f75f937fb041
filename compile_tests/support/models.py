"""Tiny Hugging Face models with random weights, large enough that broken attention shows."""

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCABULARY = 100
_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size t2u_vocab_size",
    66: "max_position_embeddings max_encoder_position_embeddings max_decoder_position_embeddings",
    48: """intermediate_size hidden_dim d_ff d_inner feed_forward_size encoder_ffn_dim
        decoder_ffn_dim""",
    32: """hidden_size d_model dim emb_dim embedding_size pooler_hidden_size input_embedding_size
        output_embedding_size true_hidden_size intra_bottleneck_size d_latents""",
    16: """entity_vocab_size entity_emb_size shape_vocab_size pronunciation_vocab_size
        embedding_rank""",
    8: """head_dim d_kv d_head attention_head_size attention_window local_attention sliding_window
        num_latents""",
    4: """num_attention_heads num_heads n_heads n_head encoder_attention_heads num_experts
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        num_local_experts local_radius""",
    2: """num_hidden_layers num_layers n_layers n_layer encoder_layers decoder_layers
        num_encoder_layers num_decoder_layers num_self_attends_per_block""",
    0.0: "encoder_layerdrop decoder_layerdrop layerdrop",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DISENTANGLED = {
    "relative_attention": True,
    "pos_att_type": ["c2p", "p2c"],
    "max_relative_positions": 16,
}
_SPECIAL = {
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
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "visual_embed": False},
    "lilt": {"hidden_size": 48},
    "mobilebert": {"normalization_type": "layer_norm"},  # or our large weights would overflow
    "neomme": {"head_dim": 16},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"]},
    "switch_transformers": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "expert_capacity": 1000,  # or packed documents would compete for it, by chance
    },
    "vit": {"image_size": 24, "patch_size": 4},
    "wav2vec2": {
        "conv_dim": [8] * 7,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    },
    "whisper": {"max_source_positions": 40, "suppress_tokens": None, "begin_suppress_tokens": None},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(default):
    settings, known = {}, default.to_dict()
    for name, value in known.items():
        if isinstance(inner := vars(default).get(name), PreTrainedConfig):
            settings[name] = type(inner)(**_shrunk(inner))
        elif name in _SMALL and type(value) in (int, float):
            settings[name] = _SMALL[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value > 6:
            settings[name] = 0 if name.startswith("pad") else 6 - len(settings) % 4
    if known.get("num_key_value_heads"):
        settings["num_key_value_heads"] = (
            2 if known["num_key_value_heads"] < known["num_attention_heads"] else 4
        )
    if known.get("layer_types"):  # one layer of each kind
        settings["layer_types"] = (list(dict.fromkeys(known["layer_types"])) * 2)[:2]
    return settings


def tiny_config(model_type, **changes):
    if model_type == "encoder-decoder":
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
            tiny_config("bert"), tiny_config("bert")
        )
    kind = CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()) | _SPECIAL.get(model_type, {}) | changes)


def tiny(model_type, auto=None, implementation=None, **changes):
    if auto is not None:
        build = auto.from_config
    elif model_type in modeling_auto.MODEL_MAPPING_NAMES and "seamless" not in model_type:
        build = AutoModel.from_config
    else:
        names = (
            modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
            | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
            | modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
        )
        build = getattr(transformers, names[model_type])._from_config
    torch.manual_seed(0)
    model = build(tiny_config(model_type, **changes), attn_implementation=implementation).eval()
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

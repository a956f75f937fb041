"""Tiny models that have a window of their own, as their configs have it: causal or two-way."""

import contextlib
import copy
from unittest import mock

import torch
from transformers import CONFIG_MAPPING

from compile_tests.support.models import builder, loud, shrunk
from lfattn.backends import selection

WINDOW = 8
LONG = 530  # so long that layers with full attention may run on the op too
_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_THREE_AXES = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_CODEC = {"upsample_groups": 32, "num_filters": 4, "upsampling_ratios": [2]}
_MIMI = _CODEC | {
    "codebook_size": 64,
    "codebook_dim": 8,
    "vector_quantization_hidden_dimension": 8,
    "num_quantizers": 2,
    "layer_scale_initial_scale": 1.0,
}
_POCKET = _CODEC | {"latent_stride": 2, "layer_scale_initial_scale": 1.0}
_SMALL_HEADS = {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 8,
    "sliding_window_size": WINDOW,
    "n_routed_experts": 4,
}
_BLT_PART = {"hidden_size_global": 32}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
_INDEXER = {"index_n_heads": 4, "index_head_dim": 16}
_PROJECTOR = {"out_hidden_size": 128, "projector_hidden_size": 32}
_GPT = {"n_embd": 32, "n_positions": 1024}
_LIQUID = {"n_fft": 16, "quantization_dim": 16, "num_codebooks": 2}
_SPECIAL = {
    "blt": {"encoder_hash_byte_group_vocab": 50, "local_attention_window_len": WINDOW},
    **dict.fromkeys(["blt_local_encoder", "blt_local_decoder"], _BLT_PART),
    **dict.fromkeys(["codegen", "gptj"], _GPT | {"rotary_dim": 4}),
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys(
            _BOTH_KINDS["layer_types"], _ROPE | {"mrope_section": [1, 1, 2]}
        )
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER | {"index_topk": 64},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "n_routed_experts": 4,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "index_n_heads": 2,
        "index_head_dim": 8,
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": _LATENT | _INDEXER | {"per_layer_config": {}, "head_dim": 16},
    "dots3_note_vision_encoder": {
        "mlp_layer_types": ["dense", "dense"],
        "per_layer_config": {},
        "adapter_in_dim": 32,
        "adapter_out_dim": 32,
    },
    "ergo": {"first_dense_intermediate_size": 48, "shared_intermediate_size": 48},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "intermediate_size": [48, 48],
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "gemma4_audio": {"subsampling_conv_channels": [8, 8], "attention_context_left": WINDOW},
    "gpt2": _GPT,
    **{f"{x}_vision": {"text_hidden_size": 32} for x in ("inkling", "inkling2")},
    **dict.fromkeys(["inkling_text", "inkling2_text", "inkling2_loop_text"], _SMALL_HEADS),
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
    },
    "lara_mini": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
    },
    "liquid_codec": {"num_codebooks": 2},
    "liquid_codec_decoder": _LIQUID | {"hop_length": 4},
    "liquid_codec_encoder": _LIQUID
    | _BOTH_KINDS
    | {"rope_parameters": dict.fromkeys(_BOTH_KINDS["layer_types"], _ROPE)},
    "llama4": {"pad_token_id": 0},
    "llama4_vision_model": {
        "projector_input_dim": 32,
        "projector_output_dim": 32,
        "vision_output_dim": 32,
    },
    **dict.fromkeys(["mimi", "mimi_encoder", "mimi_decoder"], _MIMI),
    "minimax_m3_vl_text": _INDEXER
    | {
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "index_n_heads": 2,
        "index_block_size": 16,
        "index_topk_blocks": 4,
        "dense_intermediate_size": 48,
        "shared_intermediate_size": 48,
    },
    "ministral": {"head_dim": 8},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "moonshine_streaming_encoder": {"sliding_windows": [[WINDOW, 4], [WINDOW, 0]]},
    **dict.fromkeys(["muse_glimmer", "muse_spark"], _PROJECTOR),
    "muse_spark_audio": {
        "patch_sizes": [2, 2],
        "hidden_sizes": [8, 8],
        "depths": [1, 1],
        "out_hidden_size": 32,
    },
    "muse_spark_text": {"moe_hidden_size": 32},
    "nemotron_asr_streaming_encoder": {"num_mel_bins": 16, "default_num_lookahead_tokens": 1},
    "neomme": {"head_dim": 16},
    "phi4_multimodal_audio": {"nemo_conv_channels": 8, "num_blocks": 1},
    **{f"pocket_tts_audio_tokenizer{x}": _POCKET for x in ("", "_encoder", "_decoder")},
    "qwen2_5_omni_talker": _THREE_AXES,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 3},
    "qwen2_moe": {"shared_expert_intermediate_size": 48},
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"], _THREE_AXES),
    "qwen2_vl_vision": {"embed_dim": 32},
    "recurrent_gemma": {
        "block_types": ["recurrent", "attention"],
        "attention_window_size": WINDOW,
        "lru_width": 32,
    },
    "xglm": {"attention_heads": 4},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"]},
}


def _special(config):
    known = config.to_dict()
    changes = {name: WINDOW for name in ("sliding_window", "attention_chunk_size") if name in known}
    if known.get("attention_chunk_size") is None:
        changes.pop("attention_chunk_size", None)
    if "use_sliding_window" in known:
        changes["use_sliding_window"] = True
    if changes and set(known.get("layer_types") or ()) == {"full_attention"}:
        changes["layer_types"] = ["sliding_attention", "full_attention"]
    if "max_position_embeddings" in known:
        changes["max_position_embeddings"] = 4096
    return changes | _SPECIAL.get(config.model_type, {})


def windowed_config(model_type, **changes):
    if model_type.endswith("_assistant") and model_type.startswith("gemma4"):
        no_extras = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text = windowed_config(model_type.replace("assistant", "text"), **no_extras)
        return CONFIG_MAPPING[model_type](text_config=text, backbone_hidden_size=32, **changes)
    if model_type == "paligemma":  # PaliGemma 2
        changes = {"text_config": windowed_config("gemma2"), "projection_dim": 32} | changes
    default = CONFIG_MAPPING[model_type]()
    settings = shrunk(default, _special) | _special(default) | changes
    return type(default)(**copy.deepcopy(settings))  # a config may write to what it is given


def both(model_type, auto=None, **changes):
    """The model on lfattn, and with the same weights on eager attention."""
    build = builder(model_type) if auto is None else auto.from_config
    torch.manual_seed(0)
    ours = loud(build(windowed_config(model_type, **changes), attn_implementation="lfattn"))
    eager = build(windowed_config(model_type, **changes), attn_implementation="eager").eval()
    eager.load_state_dict(ours.state_dict())
    return ours, eager


@contextlib.contextmanager
def op_calls():
    """Collects the op's calls, also those of compiled code."""
    calls, forward = [], selection.forward

    def counted(call, *args):
        calls.append(call)
        return forward(call, *args)

    with mock.patch.object(selection, "forward", counted):
        yield calls

"""What is special about each model type: a row of data, and at most a few lines."""

import functools
import inspect

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_bidirectional_mask

from lfattn.hf.families import (
    albert,
    big_bird,
    deberta,
    layoutlmv3,
    longformer,
    position_tables,
    relative_bias,
    speech,
)
from lfattn.hf.families import own_attention as own
from lfattn.hf.pickling import ROLES
from lfattn.hf.state.family import FAMILIES, NOT_TEXT, TEXT, Family, Reach, Table
from lfattn.hf.state.patched import STATE
from lfattn.hf.surgery.subclass import Around, Inputs
from lfattn.hf.tracing import can_read


def _either_side(name: str, module: nn.Module) -> Reach | None:
    reach = getattr(module, name)
    return (reach, reach) if reach else None


def _flash_window(module: nn.Module) -> Reach | None:
    reach = _either_side("sliding_window", module)
    return reach and (reach[0] - 1, reach[1] - 1)


def _gemma3_window(module: nn.Module) -> Reach | None:
    is_its_own = getattr(module.config, "use_bidirectional_attention", False)
    return _flash_window(module) if is_its_own else _either_side("sliding_window", module)


def _t5gemma2_window(module: nn.Module) -> Reach | None:
    width = _either_side("sliding_window", module)
    return width and ((width[0] - 1) // 2, width[1] // 2)


def _pad_by_id(module: PreTrainedModel, inputs: Inputs) -> None:
    if inputs.get("attention_mask") is None and inputs.get("input_ids") is not None:
        inputs["attention_mask"] = inputs["input_ids"] != module.config.pad_token_id


def _pad_by_length(module: PreTrainedModel, inputs: Inputs) -> None:
    lengths, ids = inputs.get("lengths"), inputs.get("input_ids")
    tokens = inputs.get("inputs_embeds") if ids is None else ids
    if lengths is None and ids is not None:
        lengths = (ids != module.config.pad_index).sum(1)
    if inputs.get("attention_mask") is None and lengths is not None and tokens is not None:
        inputs["attention_mask"] = (
            torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        )


def _check_padding(module: PreTrainedModel, inputs: Inputs) -> None:
    """For a model that reads its padding, a text that fits must be padded as in stock."""
    ids, fits = inputs.get("input_ids"), getattr(module, STATE).settings.full_length
    is_hidden = (
        inputs.get("attention_mask") is not None and not getattr(module, STATE).family.reads_padding
    )
    if is_hidden or ids is None or not fits or not can_read(ids) or ids.shape[-1] <= fits + 1:
        return
    if (ids[..., fits:] == ids[..., -1:]).all(-1).any():
        raise ValueError(
            f"A text of this batch fits in {fits} tokens and is padded further, which would change "
            "this model's output for it. Put the longer texts into a batch of their own."
        )


def _check_table(head: PreTrainedModel, inputs: Inputs) -> None:
    """TAPAS's head pools by cell, and takes all past its last row or column for that one."""
    types, config = inputs.get("token_type_ids"), head.config
    if types is None or not hasattr(head, "column_output_weights") or not can_read(types):
        return
    for at, kind in ((2, "rows"), (1, "columns")):
        most = getattr(config, f"max_num_{kind}")
        if (last := int(types[..., at].max())) >= most:
            raise ValueError(
                f"This table has {last} {kind}, and the head tells only {most - 1} apart. Set "
                f"model.config.max_num_{kind} to {last + 1}, or split the table."
            )


def _odd_config(config: PreTrainedConfig) -> str | None:
    for name, reason in (
        ("causal", "it is set up as a decoder"),
        ("use_prompt", "its prompts add keys that are not tokens"),
        ("quant_mode", "its integer softmax is another function"),
        ("talking_head", "it mixes heads around the softmax"),
    ):
        if getattr(config, name, False):
            return f"with {name}=True, {reason}"
    if getattr(config, "encoder_attention_type", "local") != "local":
        return "its transient global keys are not tokens"
    return None


def _own(*classes: str, forward: Around = own.plain) -> Family:
    return Family(classes, forward, refuses=_odd_config)


def _each(types: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(types.split(), family)


# Older releases of transformers split no encoder's input by position.
_SPLITS = "position_ids" in inspect.signature(create_bidirectional_mask).parameters
_LEARNED = Table("embed_positions", position_tables.learned)
_GENERATED = Table("embed_positions", position_tables.generated)
_T5 = Family(methods={"compute_bias": relative_bias.t5})
_DEBERTA = _own("DisentangledSelfAttention")._replace(
    methods={"get_attention_mask": deberta.the_call, "get_rel_pos": deberta.the_call},
    pinned=("max_relative_positions",),
    averages_padding=True,
)
_BIG_BIRD = Family(
    ("BigBirdSelfAttention", "BigBirdBlockSparseAttention"),
    own.plain,
    switch=big_bird.switch,
    needs_window=big_bird.needs_window,
)
_LONGFORMER = Family(
    ("LongformerSelfAttention", "LEDEncoderSelfAttention"),
    longformer.attention,
    functools.partial(_either_side, "one_sided_attn_window_size"),
    banded=True,
    read_masks=longformer.read_masks,
)
_POOLS_LAST = TEXT._replace(
    methods={f"{x}TextEmbeddings.forward": position_tables.clip for x in ("Siglip", "Siglip2")},
    reads_padding=True,
    needs_padding="it pools its last position",
    read_masks=_check_padding,
)
_SPEECH = NOT_TEXT._replace(vouches=True, within="encoder")
_CONFORMER = _SPEECH._replace(
    attention=("Wav2Vec2ConformerSelfAttention", "Wav2Vec2BertSelfAttention"),
    forward=speech.conformer,
    needs_band=lambda x: x.position_embeddings_type == "relative",
)
_PARAKEET = _SPEECH._replace(
    within=None,
    attention=("ParakeetEncoderAttention",),
    forward=speech.parakeet,
    averages_padding=True,
    run=speech.run_parakeet,
    methods={
        "ParakeetEncoderSubsamplingConv2D.forward": speech.parakeet_subsampling,
        "ParakeetEncoderBlock.forward": speech.parakeet_block,
    },
    needs_band=lambda _: True,
    trained_length=lambda _: 512,  # 41 s
)

FAMILIES |= {
    **_each("esmc eurobert gte jina_embeddings_v3 nomic_bert", Family()),
    **_each("distilbert layoutlm markuplm mobilebert splinter", Family()),
    **_each(
        """bert camembert data2vec-text electra ernie esm roberta roberta-prelayernorm roc_bert
        xlm-roberta xlm-roberta-xl""",
        Family(splits=_SPLITS),
    ),
    **_each("bart blenderbot blenderbot-small marian mbart pegasus plbart", Family(table=_LEARNED)),
    **_each("t5 mt5 umt5", _T5),
    **_each("seamless_m4t seamless_m4t_v2", Family(within="text_encoder", table=_GENERATED)),
    **_each("modernbert ultrabert openai_privacy_filter", Family(own_window=_flash_window)),
    **_each("modernvbert ultravbert", Family(within="text_model", own_window=_flash_window)),
    **_each("siglip_text_model siglip2_text_model", _POOLS_LAST),
    "albert": Family(
        schedule=albert.schedule,
        methods={"AlbertTransformer.forward": albert.run_layers},
        layer="AlbertLayer",
    ),
    "clip_text_model": Family(
        causal=True,
        methods={"CLIPTextEmbeddings.forward": position_tables.clip},
        needs_whole="it pools its last token",
        read_masks=_check_padding,
    ),
    "embedding_gemma2": TEXT._replace(within="language_model"),
    "gemma3_text": TEXT._replace(own_window=_gemma3_window),
    "m2m_100": Family(table=_GENERATED),
    "neomme": Family(
        own_window=_flash_window, by_token={"initial_hidden_states": 1, "value_embeds": 1}
    ),
    "switch_transformers": _T5._replace(
        needs_padding="its experts each take a fixed number of tokens from each row of the batch"
    ),
    "t5gemma": Family(
        own_window=functools.partial(_either_side, "sliding_window"), read_masks=_pad_by_id
    ),
    "t5gemma2": Family(within="text_model", own_window=_t5gemma2_window),
    "tipsv2_text_model": Family(
        methods={"Tipsv2TextEmbeddings.forward": position_tables.clip},
        needs_whole="it pools the mean of all tokens",
        pools_by_mask=True,
        capped=True,
    ),
    "vit": NOT_TEXT._replace(vouches=True),
    "vjepa2": NOT_TEXT._replace(within="encoder"),
    "wav2vec2": _SPEECH,
    "whisper": _SPEECH._replace(
        within=None, capped=True, trained_length=lambda x: x.max_source_positions
    ),
    "xmod": Family(splits=_SPLITS, needs_padding="it picks an adapter for each row of the batch"),
    # Those with an attention class of their own.
    **_each(
        "flaubert xlm",
        _own("MultiHeadAttention")._replace(
            read_masks=_pad_by_length, needs_padding="it has no module for a whole layer"
        ),
    ),
    "big_bird": _BIG_BIRD,
    "bigbird_pegasus": _BIG_BIRD._replace(
        attention=("BigBirdPegasusSelfAttention", "BigBirdPegasusBlockSparseAttention"),
        table=_LEARNED,
    ),
    "deberta": _DEBERTA._replace(forward=deberta.first_version),
    "deberta-v2": _DEBERTA._replace(forward=deberta.second_version),
    "fsmt": _own("Attention", forward=own.time_first)._replace(
        table=_GENERATED, capped=False, needs_padding="its layers take the batch second"
    ),
    "ibert": _own("IBertSelfAttention", forward=own.ibert),
    "layoutlmv3": _own("LayoutLMv3SelfAttention", forward=layoutlmv3.attention)._replace(
        methods={"LayoutLMv3Encoder.forward": layoutlmv3.run_layers},
        appends="an image's patches may follow its text",
    ),
    "led": _LONGFORMER._replace(
        run=longformer.run_led, length="max_encoder_position_embeddings", table=_LEARNED
    ),
    "lilt": _own("LiltSelfAttention", forward=own.lilt)._replace(
        needs_padding="its layers carry two kinds of hidden state"
    ),
    "longformer": _LONGFORMER._replace(
        run=longformer.run_longformer, read_head=longformer.default_globals
    ),
    "longt5": _own("LongT5LocalAttention", forward=relative_bias.longt5)._replace(
        own_window=functools.partial(_either_side, "local_radius")
    ),
    "megatron-bert": _own("MegatronBertSelfAttention"),
    "mpnet": _own("MPNetSelfAttention")._replace(
        methods={"compute_position_bias": relative_bias.mpnet}
    ),
    "mvp": _own("MvpAttention")._replace(table=_LEARNED),
    "prophetnet": _own("ProphetNetAttention", forward=own.prophetnet)._replace(
        table=Table("position_embeddings", position_tables.prophetnet)
    ),
    "rembert": _own("RemBertSelfAttention"),
    "roformer": _own("RoFormerSelfAttention", forward=own.roformer)._replace(
        relative=True, by_token={"sinusoidal_pos": 2}
    ),
    "squeezebert": _own("SqueezeBertSelfAttention", forward=own.squeezebert)._replace(
        needs_padding="its layers take the tokens last"
    ),
    "tapas": _own("TapasSelfAttention")._replace(  # it counts positions by cell
        relative=True, capped=False, read_head=_check_table
    ),
    # Speech encoders with a position bias.
    **_each("parakeet_ctc parakeet_encoder", _PARAKEET),
    **_each("wav2vec2-bert wav2vec2-conformer", _CONFORMER),
    "sew-d": _SPEECH._replace(
        attention=("DisentangledSelfAttention",),
        forward=speech.sew_d,
        methods={"get_attention_mask": speech.key_mask, "get_rel_pos": deberta.the_call},
        reads_padding=False,
    ),
    "wavlm": _SPEECH._replace(attention=("WavLMAttention",), forward=speech.wavlm),
}

# Before these releases of transformers, they too had attention classes of their own.
_RELEASE = Version(transformers.__version__).release
for _type, _until, _attention, _forward in (
    ("seamless_m4t", (5, 16), "SeamlessM4TAttention", own.plain),
    ("seamless_m4t_v2", (5, 16), "SeamlessM4Tv2Attention", own.plain),
    ("t5", (5, 15), "T5Attention", relative_bias.older_t5),
    ("mt5", (5, 15), "MT5Attention", relative_bias.older_t5),
    ("umt5", (5, 15), "UMT5Attention", relative_bias.older_t5),
    ("switch_transformers", (5, 15), "SwitchTransformersAttention", relative_bias.older_t5),
):
    if _until > _RELEASE:
        FAMILIES[_type] = FAMILIES[_type]._replace(attention=(_attention,), forward=_forward)

for _type, _row in FAMILIES.items():
    _parts = {"attention": _row.forward, "table": _row.table and _row.table.forward, **_row.methods}
    ROLES |= {f"{_type}: {k}": f"{x.__module__}:{x.__name__}" for k, x in _parts.items() if x}

REFUSED = {
    "bros": "its scores depend on the boxes of every pair of tokens",
    "canine": "it also attends over a downsampled sequence, which masks don't describe",
    "convbert": "half of its heads are convolutions, computed inside its attention module",
    "fnet": "it has no attention",
    "funnel": "it pools its queries, so they and the keys differ in length",
    "granite_speech5_ctc": "it attends within blocks already, with a bias of its own",
    "luke": "it uses other queries for each pairing of words and entities",
    "mra": "it approximates attention with blocks chosen from the data",
    "nllb-moe": "its expert router reads the attention mask over pairs of tokens",
    "nystromformer": "it approximates attention with landmarks",
    "pegasus_x": "its global states are not tokens of the input",
    "perceiver": "its latents attend to the input, which is not self-attention",
    "reformer": "it chooses keys by hashing",
    "xlnet": "its scores depend on segment pairs and on unbounded offsets",
    "yoso": "it has no softmax: it estimates attention by hashing",
}

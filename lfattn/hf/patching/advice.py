"""What `patch` warns of: things that it will do as asked, and that the caller may not want."""

from collections.abc import Iterator

from lfattn.hf.patching import layers
from lfattn.hf.patching.plan import Plan

_TOKEN_TASKS = ("ForQuestionAnswering", "ForQuestionAnsweringSimple", "ForTokenClassification")


def about(plan: Plan) -> Iterator[str]:
    target, settings = plan.target, plan.settings
    stock = settings.trained_length or settings.stock_length
    patterns = [layer.pattern for layer in plan.layers if layer.pattern]
    widest = max((x.left + x.right + x.block - 1 for x in patterns), default=0)
    if stock and plan.length and target.tables.tables and min(widest, plan.length) > stock:
        yield (
            f"window {widest} is wider than the {stock} positions that the model was "
            "trained on. Quality collapses there until it is fine-tuned."
        )
    if target.tables.tables and (plan.length or 0) < (target.tables.length or 0):
        yield (
            f"max_length={settings.max_length} drops the model's positions from "
            f"{plan.length} to {target.tables.length}, and any training that they had."
        )
    if target.state and target.state.added_projections and not settings.global_projections:
        yield (
            "Patching again without global_projections=True drops the model's global projections."
        )
    named = layers.numbered(settings.layers, len(plan.layers))
    for option in ("dilation", "block"):
        rewritten = [
            layer.number
            for layer, own in zip(plan.layers, target.own_windows(), strict=True)
            if own and not layers.is_replaced(settings, own)
            if option not in named.get(layer.number, {})
        ]
        value = getattr(settings, option)
        if rewritten and max(value if isinstance(value, list) else [value]) > 1:
            yield (
                f"{option}={value} also changes the windows that layers {rewritten} were "
                f"trained with. To spare them, set it by layer with layers={{n: {{{option!r}: "
                f"{value}}}}} instead."
            )
    heads = [cls.__name__ for head in (target.model, *plan.heads) for cls in type(head).__mro__]
    if settings.unpad and any("ForQuestionAnswering" in name for name in heads):
        yield (
            "With unpad=True this head's logits at padding are not those that it was trained to "
            "give. Mask them before you take the best span."
        )
    is_token_task = any(name.endswith(_TOKEN_TASKS) for name in heads)
    if is_token_task and settings.full_length and not settings.trained_length:
        yield (
            "Pass trained_length= with the longest input that this head was fine-tuned on, such "
            "as 384 for SQuAD readers or 128 for most taggers. Such heads go wrong at positions "
            "and distances that fine-tuning never showed them, which long documents reach."
        )

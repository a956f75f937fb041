"""What `patch` warns of: things that it will do as asked, and that the caller may not want."""

from collections.abc import Iterator

from torch import nn

from lfattn.hf.patching import defaults, layers
from lfattn.hf.patching.plan import PatchPlan
from lfattn.hf.patching.tokenizers import Tokenizer
from lfattn.hf.runtime.input_checks import LEFT_PADDING
from lfattn.hf.runtime.settings import ANY

_TOKEN_TASKS = ("ForQuestionAnswering", "ForQuestionAnsweringSimple", "ForTokenClassification")


def about(plan: PatchPlan) -> Iterator[str]:
    target, settings = plan.target, plan.settings
    stock = settings.trained_length or settings.stock_length
    patterns = [layer.pattern for layer in plan.layers if layer.pattern]
    widest = max((x.left + x.right + x.block - 1 for x in patterns), default=0)
    yield from _about_trained_length(plan)
    if stock and target.tables.tables and min(widest, plan.reach or 0) > stock:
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
    classes = [cls.__name__ for x in (target.model, *plan.task_models) for cls in type(x).__mro__]
    if settings.unpad and any("ForQuestionAnswering" in name for name in classes):
        yield (
            "With unpad=True this head's logits at padding are not those that it was trained to "
            "give. Mask them before you take the best span."
        )
    is_token_task = any(name.endswith(_TOKEN_TASKS) for name in classes)
    if is_token_task and settings.full_length and not settings.trained_length:
        yield (
            "Pass trained_length= with the longest input that this head was fine-tuned on, such "
            "as 384 for SQuAD readers or 128 for most taggers. Such heads go wrong at positions "
            "and distances that fine-tuning never showed them, which long documents reach."
        )


def _about_trained_length(plan: PatchPlan) -> Iterator[str]:
    target, trained = plan.target, plan.settings.trained_length
    before = target.state and target.state.settings
    was_shorter = before and before.trained_length not in (None, trained)
    fix = (
        "Unless the model has been fine-tuned at that length, pass the longest input that it was "
        "trained on. After a patch, max_seq_length is no longer that."
    )
    if trained and target.family.text and trained > (stock := defaults.trained_length(target)):
        yield f"trained_length={trained} is beyond the stock model's {stock} positions. {fix}"
    elif trained and before and was_shorter and trained == before.max_length:
        yield f"trained_length={trained} was this model's max_length until now. {fix}"


def about_questions(plan: PatchPlan) -> Iterator[str]:
    """For a caller who has not chosen `balance`."""
    if plan.settings.asked_length != ANY or not plan.settings.full_length:
        return
    for model in (plan.target.model, *plan.task_models):
        names = " ".join(cls.__name__ for cls in type(model).__mro__)
        ranks = "ForSequenceClassification" in names and model.config.num_labels == 1
        if ranks or "ForQuestionAnswering" in names:
            yield (
                "If this head reads a question beside a document, pass balance=True. Without it, "
                "the longer the document, the less the question's tokens attend to each other, "
                "which favours long passages and weakens answers. balance=False silences this."
            )


def about_padding(plan: PatchPlan, given: nn.Module, tokenizers: list[Tokenizer]) -> Iterator[str]:
    """Of what reads the outputs at padding. `given` is what `patch` was given."""
    if plan.may_pool and any(getattr(x, "padding_side", None) == "left" for x in tokenizers):
        yield LEFT_PADDING
    settings = plan.settings
    is_bare = (settings.full_length or settings.window is None) and not settings.unpad
    expansions = (getattr(module, "query_expansion", None) for module in given.modules())
    if not is_bare and any(isinstance(x, dict) and not x.get("attend") for x in expansions):
        yield (
            "This model's query expansion scores the vectors of masked tokens. With a pattern or "
            "unpad=True those see nothing of the query. Patch it without, or fine-tune it with "
            "the expansion's 'attend' set to True."
        )

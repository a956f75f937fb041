"""What `patch` warns of: options that it will honour, and that the caller may not want."""

from collections.abc import Iterator

from torch import nn

from lfattn.hf.patching import defaults, layers, readings
from lfattn.hf.patching.plan import PatchPlan
from lfattn.hf.patching.probe import Findings
from lfattn.hf.surgery.subclass import Inputs


def about(plan: PatchPlan, given: Inputs, model: nn.Module) -> Iterator[str]:
    """`model` and the options are what `patch` was given."""
    yield from _about_lengths(plan, given)
    yield from _about_pattern(plan, given)
    yield from _about_padding(plan, model)


def _about_lengths(plan: PatchPlan, given: Inputs) -> Iterator[str]:
    target, settings, trained = plan.target, plan.settings, given.get("trained_length")
    if (
        trained
        and target.family.text
        and trained > (stock := defaults.stock_length(target, Findings()))
    ):
        yield (
            f"trained_length={trained} is beyond the stock model's {stock} positions. Leave it "
            "out, unless the model has been fine-tuned at that length."
        )
    if target.tables.tables and (plan.length or 0) < (target.tables.length or 0):
        yield (
            f"max_length={settings.max_length} drops the model's positions from "
            f"{plan.length} to {target.tables.length}, and any training that they had."
        )
    is_short_head = readings.reading_for([target.model, *plan.task_models]).has_overlap
    has_grown = (plan.length or 0) > (target.tables.length or 0)
    if is_short_head and has_grown and settings.full_length and not settings.trained_length:
        yield (
            f"max_length={settings.max_length} gives a copied position table, which is for "
            "training. Untrained, this head goes wrong at its later positions. Leave max_length "
            "out, or pass trained_length= too."
        )
    wants_overlap = given.get("overlap", trained) and target.tables.is_absolute
    if wants_overlap and (reason := defaults.against_overlap(target, settings)):
        yield (
            f"This model gets overlap=0, since {reason}. It may then miss a name or an answer "
            "that lies across a restart of the positions. Pass overlap=0 to accept that."
        )


def _about_pattern(plan: PatchPlan, given: Inputs) -> Iterator[str]:
    target, settings = plan.target, plan.settings
    stock = settings.trained_length or settings.stock_length
    patterns = [layer.pattern for layer in plan.layers if layer.pattern]
    widest = max((x.left + x.right + x.block - 1 for x in patterns), default=0)
    if given and stock and target.tables.tables and min(widest, plan.reach or 0) > stock:
        yield (
            f"window {widest} is wider than the {stock} positions that the model was "
            "trained on. Quality collapses there until it is fine-tuned."
        )
    if target.state and target.state.added_projections and not settings.global_projections:
        yield "global_projections=False drops the model's global projections."
    named = layers.numbered(settings.layers, len(plan.layers))
    for option in given.keys() & {"dilation", "block"}:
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


def _about_padding(plan: PatchPlan, model: nn.Module) -> Iterator[str]:
    """Of what reads the outputs at padding."""
    settings = plan.settings
    is_bare = (settings.full_length or settings.window is None) and not settings.unpad
    expansions = (getattr(module, "query_expansion", None) for module in model.modules())
    if not is_bare and any(isinstance(x, dict) and not x.get("attend") for x in expansions):
        yield (
            "This model's query expansion scores the vectors of masked tokens. With a pattern or "
            "unpad=True those see nothing of the query. Patch it without, or fine-tune it with "
            "the expansion's 'attend' set to True."
        )

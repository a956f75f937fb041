"""From settings to each layer's pattern, and back."""

from collections.abc import Sequence

from lfattn.core.pattern import Pattern
from lfattn.hf.state.family import Reach
from lfattn.hf.state.patched import Layer
from lfattn.hf.state.settings import Exceptions, Settings

_Options = dict[str, int | Sequence[int]]


def planned(settings: Settings, windows: Sequence[Reach | None], heads: int) -> list[Layer]:
    """`windows` has those that the layers were trained with, or None for full attention."""
    by_number = numbered(settings.layers, len(windows))
    layers = []
    for number, own in enumerate(windows):
        options = _usual(settings, own) | dict(by_number.get(number, {}))
        if "window" not in options and number in by_number:
            raise ValueError(f"layers[{number}] is a full layer. Give it a window too.")
        pattern = _parsed(options) if "window" in options else None
        if pattern is not None:
            pattern.check(heads)
        layers.append(Layer(pattern, settings.window is None or is_replaced(settings, own), number))
    return layers


def exceptions(
    settings: Settings, windows: Sequence[Reach | None], layers: Sequence[Layer | None]
) -> Exceptions:
    """The `layers` option that would give these layers their patterns."""
    found = {}
    for number, (own, layer) in enumerate(zip(windows, layers, strict=True)):
        if layer is None or layer.pattern is None:
            continue
        usual, pattern = _usual(settings, own), layer.pattern
        actual: _Options = {
            "window": [pattern.left, pattern.right],
            "dilation": list(pattern.dilation),
            "block": pattern.block,
        }
        base = {"window": actual["window"]} | usual
        differs = {k: x for k, x in actual.items() if _parsed(base | {k: x}) != _parsed(base)}
        if differs or "window" not in usual:
            found[number] = differs if "window" in usual else {"window": base["window"]} | differs
    return found


def numbered(exceptions: Exceptions, depth: int) -> Exceptions:
    """With negative numbers counted from the top."""
    found: dict[int, _Options] = {}
    for number, options in exceptions.items():
        if not -depth <= number < depth:
            raise ValueError(
                f"layers names layer {number}, but the encoder has {depth}. Use 0 to {depth - 1}."
            )
        found.setdefault(number % depth, {}).update(options)
    return found


def is_replaced(settings: Settings, own: Reach | None) -> bool:
    """Whether the caller's window goes to a layer that was trained with `own`."""
    return settings.window is not None and (own is None or settings.every_layer)


def _usual(settings: Settings, own: Reach | None) -> _Options:
    window = settings.window if is_replaced(settings, own) else own
    options: _Options = {"dilation": settings.dilation, "block": settings.block}
    return options if window is None else options | {"window": window}


def _parsed(options: _Options) -> Pattern:
    return Pattern.parse(options["window"], options["dilation"], block=options["block"])  # type: ignore[arg-type]

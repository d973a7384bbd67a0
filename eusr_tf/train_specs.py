"""The built-in losses, discriminators and optimizers, and the specs that select them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from eusr_tf.errors import EusrError
from eusr_tf.plugins import is_plugin_name
from eusr_tf.specs import Spec, parse_spec, split_top_level

_VGG16_LAYERS = [
    f"{stage}_{index + 1}"
    for stage, count in enumerate((2, 2, 3, 3, 3), 1)
    for index in range(count)
]


class Rule(NamedTuple):
    """The valid values of an argument."""

    is_valid: Callable[[Any], bool]
    description: str


class BuiltIn(NamedTuple):
    """A built-in's default `weight`, and the rule for each of its optional `arguments`."""

    weight: float = 1.0
    arguments: Mapping[str, Rule] = {}


def _is_width(value: Any) -> bool:
    return type(value) is int and 1 <= value <= 2048


def _is_widths(value: Any) -> bool:
    return isinstance(value, tuple) and 1 <= len(value) <= 12 and all(map(_is_width, value))


def _is_weight(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_layer_weights(value: Any) -> bool:
    is_mapping = isinstance(value, dict) and bool(value)
    return is_mapping and all(key in _VGG16_LAYERS and _is_weight(value[key]) for key in value)


_WIDTH = Rule(_is_width, "an integer from 1 to 2048")
_WIDTHS = Rule(_is_widths, "a tuple of up to 12 integers from 1 to 2048")
_EPSILON = Rule(lambda value: _is_weight(value) and value > 0, "a positive number")
_DECAY = Rule(_is_weight, "a number of 0 or more")
_LAYERS = Rule(_is_layer_weights, "weights by VGG-16 layer, such as {'2_2': 0.1, '5_3': 1}")
_DISTANCE = Rule(lambda value: value in ("l1", "l2"), "'l1' or 'l2'")

# The weights are for pixels of 0 to 255. The paper gives none: those of c, d and dct follow its
# first author's later code (docs/paper.md).
LOSSES = {
    "c": BuiltIn(),
    "d": BuiltIn(0.1),
    "dct": BuiltIn(0.012),
    "band": BuiltIn(2.0),
    "features": BuiltIn(50.0),
    "mse": BuiltIn(),
    "charbonnier": BuiltIn(arguments={"epsilon": _EPSILON}),
    "tv": BuiltIn(),
    "vgg22": BuiltIn(),
    "vgg54": BuiltIn(),
    "perceptual": BuiltIn(arguments={"layers": _LAYERS, "distance": _DISTANCE}),
}
DISCRIMINATORS = {
    "paper": BuiltIn(arguments={"widths": _WIDTHS}),
    "srgan": BuiltIn(arguments={"widths": _WIDTHS}),
    "patch": BuiltIn(arguments={"widths": _WIDTHS}),
    "features": BuiltIn(arguments={"width": _WIDTH}),
    "unet": BuiltIn(arguments={"filters": _WIDTH}),
}
OPTIMIZERS = {
    "adam": BuiltIn(arguments={"epsilon": _EPSILON}),
    "adamw": BuiltIn(arguments={"epsilon": _EPSILON, "weight_decay": _DECAY}),
    "muon": BuiltIn(arguments={"weight_decay": _DECAY}),
    "soap": BuiltIn(arguments={"weight_decay": _DECAY}),
}


def parse_component(text: str, built_ins: Mapping[str, BuiltIn], flag: str) -> Spec:
    """Return the spec in `text`, a value of `flag`: a plugin, or one of `built_ins` validated."""
    name, arguments = parse_spec(text, flag)
    if is_plugin_name(name):
        return Spec(name, arguments)
    if (name := name.lower()) not in built_ins:
        raise EusrError(
            f"{flag}: '{name}' is unknown. Choose from {', '.join(built_ins)}, or give your own as "
            "MODULE.NAME. To continue a run under other names, use `branch_from`."
        )
    rules = built_ins[name].arguments
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
    for key, value in arguments.items():
        if key not in rules:
            keys = ", ".join(rules) or "none"
            raise EusrError(f"{flag}: {name} has no argument '{key}'. It takes {keys}.")
        if not rules[key].is_valid(value):
            raise EusrError(f"{flag}: {key}={value!r} is invalid. Give {rules[key].description}.")
    return Spec(name, arguments)


def parse_weighted(
    terms: Iterable[str], built_ins: Mapping[str, BuiltIn], flag: str
) -> dict[str, float]:
    """Return the weight of each SPEC[:WEIGHT] in `terms`, by canonical spec and in canonical order.

    The order is that of `built_ins`, followed by the plugins. Checkpoints depend on it.
    """
    weights = {}
    for term in terms:
        text, *weight_texts = split_top_level(term, ":")
        spec = parse_component(text, built_ins, flag)
        if str(spec) in weights:
            raise EusrError(f"{flag}: '{spec}' is repeated. Give it once.")
        try:
            default = built_ins.get(spec.name, BuiltIn()).weight
            weights[str(spec)] = float(":".join(weight_texts)) if weight_texts else default
        except ValueError:
            weights[str(spec)] = math.nan
        if not _is_weight(weights[str(spec)]):
            raise EusrError(f"{flag}: '{term}' needs a weight of 0 or more, as in {spec.name}:0.2.")
    if not weights:
        raise EusrError(f"{flag} is empty. Name at least one of {', '.join(built_ins)}.")
    ranks = {name: rank for rank, name in enumerate(built_ins)}
    order = sorted(weights, key=lambda text: (ranks.get(get_name(text), len(ranks)), text))
    return {text: weights[text] for text in order}


def format_weighted(weights: Mapping[str, float], built_ins: Mapping[str, BuiltIn]) -> list[str]:
    """Return the canonical terms for `weights`, so that "dct,c" and "c:1,dct" are the same run."""
    defaults = {text: built_ins.get(get_name(text), BuiltIn()).weight for text in weights}
    return [text if w == defaults[text] else f"{text}:{w:.12g}" for text, w in weights.items()]


def get_name(spec_text: str) -> str:
    """Return `spec_text` without its arguments."""
    return spec_text.partition("(")[0].strip()

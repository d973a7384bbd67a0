"""Resolves the `metrics` argument: built-in names, plugin specs and functions."""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.metrics.protocol import Unscorable, as_rgb, as_rgb_pair
from eusr_tf.metrics.registry import METRICS, Metric, needs_hr
from eusr_tf.plugins import import_plugin_object, is_plugin_name
from eusr_tf.specs import parse_spec, split_top_level

type MetricArgument = str | Callable[..., float]


def select_metrics(
    requested: Sequence[MetricArgument] | None, *, has_hr: bool
) -> dict[str, Metric]:
    """Return the `requested` metrics by name, or the defaults for None.

    A string may list several metrics. Built-in metrics come first, in the order of `METRICS`.
    """
    if requested is None:
        defaults = ((name, metric) for name, metric in METRICS.items() if metric.is_default)
        return {name: metric for name, metric in defaults if has_hr or not needs_hr(metric)}
    selected: dict[str, Metric] = {}
    for argument in dict.fromkeys(item for group in requested for item in _split_list(group)):
        name, metric = resolve_metric(argument)
        if needs_hr(metric) and not has_hr:
            raise EusrError(f"`metrics`: {name} is a full-reference metric, so it needs `hr`.")
        if name in selected and not isinstance(argument, str):
            raise EusrError(f"`metrics` has two functions named {name}. Set their `__name__`.")
        selected[name] = metric
    if not selected:
        raise EusrError(f"`metrics` is empty. Choose from {', '.join(METRICS)}.")
    return {name: METRICS[name] for name in METRICS if name in selected} | selected


def resolve_metric(argument: MetricArgument) -> tuple[str, Metric]:
    """Return the name and the entry of a built-in name, a plugin spec or a function."""
    if callable(argument):
        function = getattr(argument, "func", argument)  # That of a functools.partial.
        name = f"{function.__module__}.{getattr(function, '__name__', type(function).__name__)}"
        return name, _make_plugin_metric(name, argument, {})
    if argument.lower() in METRICS:
        return argument.lower(), METRICS[argument.lower()]
    spec = parse_spec(argument, "`metrics`")
    if not is_plugin_name(spec.name):
        raise EusrError(
            f"`metrics={argument}` is unknown. Choose from {', '.join(METRICS)}, which take no "
            "arguments, or give a function as MODULE.FUNCTION."
        )
    function = import_plugin_object(spec.name, "`metrics`")
    return str(spec), _make_plugin_metric(str(spec), function, spec.arguments)


def _split_list(argument: MetricArgument) -> list[MetricArgument]:
    """Return the items of `argument`, which commas or spaces separate if it is a string."""
    if callable(argument):
        return [argument]
    parts = split_top_level(argument, ",")
    return [item for part in parts for item in split_top_level(part, " ") if item]


def _make_plugin_metric(name: str, function: Any, arguments: dict[str, Any]) -> Metric:
    """Return the entry for `function`, or for an instance if it is a class, with `arguments`."""
    if inspect.isclass(function):
        _check_arguments(name, function, (), arguments)
        function, arguments = function(**arguments), {}
    inputs = ("sr",) if _count_required_images(function, arguments) == 1 else ("hr", "sr")
    _check_arguments(name, function, inputs, arguments)
    function_with_arguments = functools.partial(function, **arguments)
    lock = threading.Lock()  # Images are scored in threads, which a plugin may not expect.

    def compute_score(*images: np.ndarray) -> float:
        images = as_rgb_pair(*images) if len(images) == 2 else (as_rgb(*images),)
        with lock:  # The function gets copies, since the other metrics need the same pixels.
            value = function_with_arguments(*(image.copy() for image in images))
        try:
            score = math.nan if value is None else float(value)
        except TypeError, ValueError:
            raise EusrError(f"`metrics`: {name} returned {value!r:.80}, not one number.") from None
        if not math.isfinite(score):
            raise Unscorable(f"{name} returned {value}")
        return score

    higher_is_better = getattr(function, "higher_is_better", None)
    if higher_is_better is None:
        return Metric(name, function=compute_score, inputs=inputs)
    return Metric(name, "higher" if higher_is_better else "lower", None, compute_score, inputs)


def _count_required_images(function: Callable[..., Any], arguments: dict[str, Any]) -> int:
    """Return the number of required positional parameters of `function` not in `arguments`."""
    return sum(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        and parameter.name not in arguments
        for parameter in inspect.signature(function).parameters.values()
    )


def _check_arguments(
    name: str, function: Callable[..., Any], inputs: Sequence[str], arguments: dict[str, Any]
) -> None:
    """Raise EusrError unless `function` accepts the positional `inputs` and `arguments`."""
    try:
        inspect.signature(function).bind(*inputs, **arguments)
    except TypeError as error:
        raise EusrError(
            f"`metrics`: cannot call {name} ({error}). A metric takes (hr, sr) or (sr), and then "
            "its keyword arguments."
        ) from None

"""The table of metrics. `evaluate`, `compare` and validation all read it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from eusr_tf.metrics.distortion import rmse, ssim, to_decibels
from eusr_tf.metrics.ma_forests import load_ma_model, ma
from eusr_tf.metrics.naturalness import load_niqe_model, niqe
from eusr_tf.metrics.protocol import perceptual_index


class Metric(NamedTuple):
    """How to compute and display one metric."""

    label: str
    better: Literal["lower", "higher"] | None = None
    digits: int | None = None  # The decimals that papers print.
    # None for LPIPS and DISTS, which `LearnedMetrics` computes in one pass through VGG-16.
    function: Callable[..., float] | None = None
    # The positional arguments of `function`: "hr", "sr", "protocol" or an earlier metric's score.
    inputs: tuple[str, ...] = ("hr", "sr", "protocol")
    is_default: bool = False
    load_model: Callable[[], object] | None = None  # If it fails, the metric is unavailable.


METRICS = {
    "rmse": Metric("RMSE", "lower", 2, rmse, is_default=True),
    "psnr": Metric("PSNR", "higher", 2, to_decibels, ("rmse",), is_default=True),
    "ssim": Metric("SSIM", "higher", 4, ssim, is_default=True),
    "niqe": Metric(
        "NIQE", "lower", 2, niqe, ("sr", "protocol"), is_default=True, load_model=load_niqe_model
    ),
    "ma": Metric(
        "Ma", "higher", 2, ma, ("sr", "protocol"), is_default=True, load_model=load_ma_model
    ),
    "pi": Metric("PI", "lower", 2, perceptual_index, ("ma", "niqe"), is_default=True),
    "lpips_vgg": Metric("LPIPS-VGG", "lower", 4),
    "dists": Metric("DISTS", "lower", 4),
}
DEFAULT_METRICS = tuple(name for name, metric in METRICS.items() if metric.is_default)


def get_metric(name: str) -> Metric:
    """Return the entry for `name`. An unknown metric has its name as its label."""
    return METRICS.get(name, Metric(name))


def needs_hr(metric: Metric) -> bool:
    """Return whether `metric` is a full-reference metric, directly or through its inputs."""
    dependencies = (METRICS[name] for name in metric.inputs if name in METRICS)
    return "hr" in metric.inputs or any(map(needs_hr, dependencies))

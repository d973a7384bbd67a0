"""The selected scores of one image, and their means. Validation and `evaluate` share them."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eusr_tf.errors import EusrError
from eusr_tf.metrics.learned import LEARNED, LearnedMetrics
from eusr_tf.metrics.protocol import Protocol, Unscorable
from eusr_tf.metrics.registry import METRICS, Metric
from eusr_tf.metrics.selection import resolve_metric

Values = dict[str, float | None]


class Scorer:
    """Computes `metrics`, which are names or resolved entries, and loads their models once.

    `unavailable` maps each metric whose model file is missing to the reason. LPIPS and DISTS are
    computed only on request, so for them a missing file raises `EusrError`.
    """

    def __init__(
        self,
        metrics: Sequence[str] | Mapping[str, Metric],
        *,
        protocol: str = "paper",
        scale: int = 4,
        vgg_weights: str | Path | None = None,
    ) -> None:
        if not isinstance(metrics, Mapping):
            metrics = dict(map(resolve_metric, metrics))
        self.names = tuple(metrics)
        self._protocol = Protocol(protocol, scale)
        self.protocol = str(self._protocol)
        learned_names = [name for name in LEARNED if name in metrics]
        self._learned = LearnedMetrics(learned_names, vgg_weights) if learned_names else None
        self.unavailable: dict[str, str] = {}
        self.metrics: dict[str, Metric] = {}  # Each metric follows those that it depends on.
        for name, metric in metrics.items():
            self._add_metric(name, metric)

    def _add_metric(self, name: str, metric: Metric) -> None:
        for dependency in metric.inputs:
            if dependency in METRICS and dependency not in self.metrics:
                self._add_metric(dependency, METRICS[dependency])
        self.metrics[name] = metric
        if missing_inputs := [key for key in metric.inputs if key in self.unavailable]:
            self.unavailable[name] = f"It needs {' and '.join(missing_inputs)}."
        elif metric.load_model:
            try:
                metric.load_model()
            except EusrError as error:
                self.unavailable[name] = str(error)

    def __call__(self, hr: np.ndarray | None, sr: np.ndarray) -> tuple[Values, list[str]]:
        """Return the scores of `sr` against `hr`, and the reasons for those that are None."""
        values: dict[str, Any] = {"hr": hr, "sr": sr, "protocol": self._protocol}
        notes = []
        for name, metric in self.metrics.items():
            arguments: list[Any] = [values.get(key) for key in metric.inputs]
            has_inputs = all(argument is not None for argument in arguments)
            try:
                if metric.function and has_inputs and name not in self.unavailable:
                    values[name] = metric.function(*arguments)
                elif self._learned and name in LEARNED and has_inputs and name not in values:
                    values |= self._learned(*arguments[:2])
            except Unscorable as error:
                notes.append(str(error))
        if values.get("psnr") == math.inf:
            values["psnr"] = None
            notes.append("equal to its HR image, so its PSNR is infinite")
        return {name: values.get(name) for name in self.names}, list(dict.fromkeys(notes))


def compute_mean_score(name: str, images: Iterable[Values]) -> float | None:
    """Return the mean of the metric `name` over the `images` that have it.

    As in PIRM, the RMSE of a set is the root of its mean squared error.
    """
    values = [value for image in images if (value := image.get(name)) is not None]
    if not values:
        return None
    if name == "rmse":
        return math.sqrt(statistics.fmean(value * value for value in values))
    return statistics.fmean(values)

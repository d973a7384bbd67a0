"""Scores the generator on the validation images."""

import dataclasses
import logging
import math

import numpy as np

from eusr_tf.config import ModelConfig, get_default_scale
from eusr_tf.data.degradations import Degradation
from eusr_tf.data.pairs import UINT16_PER_LEVEL, ImagePair, to_float
from eusr_tf.errors import EusrError
from eusr_tf.images.resize import quantize, resize
from eusr_tf.inference.backends.keras_backend import KerasBackend
from eusr_tf.metrics.registry import METRICS
from eusr_tf.metrics.scorer import Scorer, compute_mean_score
from eusr_tf.model_io.keras_model import assign_weights, build_generator, get_named_variables
from eusr_tf.model_io.model_file import ModelFile
from eusr_tf.parallel import map_in_threads
from eusr_tf.train_config import TrainConfig

log = logging.getLogger(__name__)

Scores = dict[str, float]

_SCORED_SIZE = 512  # In HR pixels. Scoring only the center keeps a validation short.
_CROP_SIZE = 192
_CROP_COUNT = 4


class Validator:
    """Scores generators of the config `model` on `pairs`, with the metrics of `config`."""

    def __init__(self, pairs: list[ImagePair], config: TrainConfig, model: ModelConfig) -> None:
        self.scale = scale = get_default_scale(model.scales)
        self.fast_path = config.fast_path
        self.generator = build_generator(dataclasses.replace(model, scales=(scale,)))
        self.lr_images, self.hr_images, degrade = [], [], Degradation(config.damage)
        for index, pair in enumerate(pairs):
            lr, hr = _crop_center(pair.lr[scale], pair.hr, _SCORED_SIZE // scale, scale)
            rng = np.random.default_rng(index)
            if rng.random() < config.degrade:
                lr = degrade(lr, hr, rng, is_lr_file=scale in pair.lr_file_scales)
            self.lr_images.append(lr)
            self.hr_images.append(hr)

        # The first of these that has a score selects best.npz.
        self.best_by: tuple[str, ...] = ("pi", "niqe") if config.phase == "gan" else ()
        if config.best_by:
            self.best_by = (config.best_by,)
        names = dict.fromkeys(("rmse", "psnr", "ssim", *self.best_by[::-1], *config.metrics))
        self.scorer = Scorer(list(names), scale=scale, vgg_weights=config.vgg16_weights)
        unavailable = self.scorer.unavailable
        for name in unavailable.keys() & {*config.metrics, config.best_by}:
            reasons = " ".join(unavailable.values())
            raise EusrError(f"`metrics` or `best_by` names {name}, which is unavailable. {reasons}")
        if unavailable:
            log.info(
                "Validation omits %s, whose files are missing (see `eusr evaluate`).",
                ", ".join(name.upper() for name in unavailable if name in names),
            )
        self.bicubic_images = [
            resize(lr, scale)
            if lr.dtype == hr.dtype
            else _quantize_like(resize(to_float(lr), scale), hr)
            for lr, hr in zip(self.lr_images, self.hr_images, strict=True)
        ]
        self.bicubic_scores = self._compute_scores(self.bicubic_images)

    def __call__(self, model_file: ModelFile) -> tuple[Scores, list[np.ndarray]]:
        """Return the mean scores of `model_file`, and crops of bicubic, its output and HR."""
        weights, source = model_file.with_scales((self.scale,)).weights, model_file.source
        assign_weights(get_named_variables(self.generator), weights, source)
        backend = KerasBackend(self.generator, self.scale, source, fast_path=self.fast_path)
        outputs = [backend.run(to_float(lr)) for lr in self.lr_images]
        if not all(np.isfinite(output).all() for output in outputs):
            return {"rmse": math.inf}, []
        sr_images = list(map(_quantize_like, outputs, self.hr_images, strict=True))
        rows = list(zip(self.bicubic_images, sr_images, self.hr_images, strict=True))[:_CROP_COUNT]
        crops = [np.hstack([_crop_center(x, x, _CROP_SIZE, 1)[0] for x in row]) for row in rows]
        return self._compute_scores(sr_images), [quantize(to_float(crop)) for crop in crops]

    def _compute_scores(self, sr_images: list[np.ndarray]) -> Scores:
        pairs = zip(self.hr_images, sr_images, strict=True)
        scores = list(map_in_threads(lambda pair: self.scorer(*pair)[0], pairs))
        means = {name: compute_mean_score(name, scores) for name in self.scorer.names}
        return {name: mean for name, mean in means.items() if mean is not None}


def _quantize_like(values: np.ndarray, hr: np.ndarray) -> np.ndarray:
    """Return `values`, of 0 to 255, in the dtype of `hr`, which is uint8 or uint16."""
    return quantize(values * UINT16_PER_LEVEL if hr.dtype == np.uint16 else values, hr.dtype)


def _crop_center(
    lr: np.ndarray, hr: np.ndarray, size: int, scale: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the central `size` by `size` pixels of `lr`, and the same region of `hr`."""
    top, left = (max(length - size, 0) // 2 for length in lr.shape[:2])
    lr = lr[top : top + size, left : left + size]
    return lr, hr[top * scale :, left * scale :][: lr.shape[0] * scale, : lr.shape[1] * scale]


def is_better(scores: Scores, best: Scores | None, metrics: tuple[str, ...]) -> bool:
    """Return whether `scores` beats `best`, by the first of `metrics` that both have."""
    for name in metrics:
        if name in scores and (best is None or name in best):
            sign = -1 if METRICS[name].better == "higher" else 1
            return best is None or sign * scores[name] < sign * best[name]
    return False

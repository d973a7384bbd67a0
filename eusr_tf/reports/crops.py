"""Figures that show one region of an image for each method, like the paper's Figs. 2 to 4."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from eusr_tf.errors import EusrError
from eusr_tf.evaluation.jobs import upscale_sample
from eusr_tf.evaluation.methods import ImageFunction, load_recipe_model
from eusr_tf.evaluation.samples import SampleImages, SamplePaths, read_sample
from eusr_tf.evaluation.score_file import ROLES, Scores
from eusr_tf.images.array import to_8_bits
from eusr_tf.inference.preview import find_detailed_region
from eusr_tf.metrics.registry import get_metric
from eusr_tf.metrics.scorer import Values
from eusr_tf.reports.figures import escape_text
from eusr_tf.reports.grouping import MethodScores, list_image_ids

_DEFAULT_CROP_SIZE = 96
_MAX_COLUMNS = 5


class ScoredImageLoader:
    """Reads or recomputes the images of score files. It opens each model once, with `plugins`."""

    def __init__(self, plugins: Sequence[str]) -> None:
        self._plugins = plugins
        self._models: dict[str, ImageFunction] = {}

    def load_images(self, scores: Scores, name: str, score_path: Path) -> SampleImages:
        """Return the sample `name` of `scores`, after checking that it is what was scored."""
        source, recipe, scale = scores["sources"][name], scores["recipe"], scores["scale"]
        hr, lr, sr = (source[role] and Path(source[role]) for role in ROLES)
        if not (hr or lr or sr) or not scale or (source["hr_pixels"] and not hr):
            raise EusrError(f"{score_path} does not contain the paths of its images")
        if recipe and sr and not sr.exists():  # The model can recompute a deleted SR file.
            sr = None
        if not sr and not recipe:
            raise EusrError(f"{score_path} names no model and no SR files; score with --save_dir")
        paths = SamplePaths(name, hr, None if sr else lr, sr)
        images = read_sample(paths, scale, keep_depth=scores["version"] >= 3)
        if not sr:
            if (key := repr(recipe)) not in self._models:
                self._models[key] = load_recipe_model(recipe, self._plugins)
            upscale_sample(images, self._models[key], scale)
        digests = images.compute_digests()
        # The model's digest identifies a recomputed image, whose rounding depends on the device.
        if not sr and recipe["digest"]:
            del digests["sr_pixels"]
        for key, digest in digests.items():
            if digest and source[key] not in (None, digest):
                role = key.removesuffix("_pixels").upper()
                raise EusrError(f"the {role} image is not the one in {score_path}; score it again")
        return images


def list_crop_names(methods: list[MethodScores], image_name: str) -> list[str]:
    """Return the name that each of `methods` has for the image that one names `image_name`."""
    names = [[name for _, name in list_image_ids(method.runs[0])] for method in methods]
    index = next(own_names.index(image_name) for own_names in names if image_name in own_names)
    return [own_names[index] for own_names in names]


def plot_crops(
    methods: list[MethodScores],
    image_name: str,
    box: tuple[int, ...] | None,
    loader: ScoredImageLoader,
) -> Figure:
    """Return the region `box` (left, top, size) of an image, by default its most detailed one."""
    panels = []
    for method, name in zip(methods, list_crop_names(methods, image_name), strict=True):
        scores = method.runs[0]
        images = loader.load_images(scores, name, method.paths[0])
        panels.append((method.name, _format_caption(scores["images"][name]), to_8_bits(images.sr)))
    if images.hr is not None:
        panels.insert(0, ("HR", "", to_8_bits(images.hr)))
    full_image = np.asarray(panels[0][2])
    height, width = full_image.shape[:2]
    crop_size = min(_DEFAULT_CROP_SIZE, height, width)
    left, top, size = box or find_detailed_region(full_image, crop_size)[:3]
    if top + size > height or left + size > width:
        raise EusrError(f"the region is outside the {width}x{height} image")

    row_count = math.ceil((len(panels) + 1) / _MAX_COLUMNS)
    column_count = math.ceil((len(panels) + 1) / row_count)
    figure = Figure(figsize=(2.7 * column_count, 3.35 * row_count), layout="constrained")
    overview, *crop_axes = figure.subplots(row_count, column_count, squeeze=False).flat
    overview.imshow(full_image)
    overview.add_patch(Rectangle((left - 0.5, top - 0.5), size, size, fill=False, color="red"))
    overview.set_title(escape_text(image_name), fontsize=9)
    for axes, (title, caption, pixels) in zip(crop_axes, panels, strict=False):
        axes.imshow(
            np.asarray(pixels)[top : top + size, left : left + size], interpolation="nearest"
        )
        axes.set_title(escape_text(title), fontsize=10)
        axes.text(0.5, -0.02, caption, ha="center", va="top", fontsize=9, transform=axes.transAxes)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure


def _format_caption(values: Values) -> str:
    """Return the main scores in `values`, with LPIPS and DISTS on a second line."""

    def format_score(name: str) -> str:
        metric = get_metric(name)
        return f"{metric.label} {values[name]:.{min(metric.digits or 3, 3)}f}"

    groups = (("psnr", "ssim", "pi" if values.get("pi") else "niqe"), ("lpips_vgg", "dists"))
    lines = (
        "  ".join(format_score(m) for m in names if values.get(m) is not None) for names in groups
    )
    return "\n".join(filter(None, lines))

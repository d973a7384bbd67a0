"""What the page does with uploaded files, independent of Gradio."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from eusr_tf.batch.executor import run_jobs
from eusr_tf.batch.inputs import InputFile
from eusr_tf.batch.planning import plan_batch
from eusr_tf.batch.upscale_options import make_batch_options
from eusr_tf.errors import EusrError
from eusr_tf.images.reading import read_image
from eusr_tf.inference import preview
from eusr_tf.inference.model_spec import resolve_model
from eusr_tf.inference.sizes import compute_output_size, parse_max_size
from eusr_tf.inference.upscaler import Upscaler, resolve_denoise, validate_scale

_REGION_SIZE = 192  # Input pixels.
_MAX_PANEL_SIZE = 1024  # Output pixels.
_OVERVIEW_SIZE = 480


class Settings(NamedTuple):
    """The values of the page's controls. They are the flags of `eusr upscale`."""

    model: str
    scale: float | None
    fit: str  # If it is not empty, it replaces `scale`.
    denoise: str  # Empty for the model's default.
    format: str  # Empty for each input's own.
    wrap: bool
    separate_alpha: bool
    keep_location: bool


class Comparison(NamedTuple):
    """One region of an image, before and after, and its position in a thumbnail."""

    original: Image.Image
    upscaled: Image.Image
    overview: Image.Image
    description: str


class BatchResult(NamedTuple):
    output_paths: list[Path]
    messages: list[str]


class Workspace:
    """Keeps the models loaded, and writes outputs under `directory`."""

    def __init__(
        self, directory: Path, plugins: Sequence[str] = (), fast_path: bool = True
    ) -> None:
        self.directory, self.plugins, self.fast_path = directory, plugins, fast_path
        self.cancelled = threading.Event()  # Setting it stops the running batch.
        self._upscalers: dict[str, Upscaler] = {}
        self._read_image = functools.lru_cache(maxsize=1)(_read_with_thumbnail)

    def get_upscaler(self, model: str) -> Upscaler:
        """Return the upscaler of `model` with default settings. Its copies share its networks."""
        if model not in self._upscalers:
            model_spec = resolve_model(model, plugins=self.plugins, fast_path=self.fast_path)
            scale = validate_scale(model_spec, None)
            self._upscalers[model] = Upscaler(model_spec, scale, preserve_tone=True)
        return self._upscalers[model]

    def _configure_upscaler(self, settings: Settings) -> Upscaler:
        max_size = parse_max_size(None, None, None, settings.fit.strip() or None)
        return dataclasses.replace(
            self.get_upscaler(settings.model),
            scale=max_size or validate_scale(None, settings.scale),
            denoise=resolve_denoise(settings.denoise or None, settings.model),
            alpha="separate" if settings.separate_alpha else "transparency",
            wrap=settings.wrap,
        )

    def compare_region(
        self, path: Path, settings: Settings, center: tuple[int, int] | None
    ) -> Comparison:
        """Return the region of `path` at `center` in its thumbnail, or its most detailed region."""
        upscaler = self._configure_upscaler(settings)
        image, thumbnail = self._read_image(path)
        height, width = image.shape[:2]
        size = compute_output_size(height, width, upscaler.scale)
        scale = max(size) / max(height, width)
        region_size = min(_REGION_SIZE, round(_MAX_PANEL_SIZE / scale))
        region = preview.find_detailed_region(image, region_size)
        ratio = thumbnail.width / width
        if center:
            x = np.clip(center[0] / ratio - region.width / 2, 0, width - region.width)
            y = np.clip(center[1] / ratio - region.height / 2, 0, height - region.height)
            region = region._replace(x=int(x), y=int(y))
        overview = thumbnail.copy()
        corners = region.x, region.y, region.x + region.width, region.y + region.height
        box = [coordinate * ratio for coordinate in corners]
        for color, line_width in (("black", 4), ("white", 2)):  # Visible on any background.
            ImageDraw.Draw(overview).rectangle(box, outline=color, width=line_width)
        return Comparison(
            preview.render_panel(image, region, Upscaler(None, scale)),
            preview.render_panel(image, region, dataclasses.replace(upscaler, scale=scale)),
            overview,
            f"{path.name}: {width}x{height} to {size[1]}x{size[0]} pixels.",
        )

    def upscale_files(
        self, paths: list[Path], settings: Settings, on_progress: Callable[[float], object]
    ) -> BatchResult:
        """Write what `eusr upscale` would for `paths`, and a ZIP archive of several outputs."""
        upscaler = self._configure_upscaler(settings)
        output_directory = tempfile.mkdtemp(dir=self.directory)
        options = make_batch_options(
            upscaler,
            output_directory,
            format=settings.format or None,
            keep_location=settings.keep_location,
        )
        plan = plan_batch([InputFile(path) for path in paths], options)
        messages = plan.failures + [
            f"{file} is already large enough." for file in plan.large_enough
        ]
        output_paths: list[Path] = []

        def report_progress(fraction: float) -> None:
            if self.cancelled.is_set():
                raise KeyboardInterrupt
            on_progress(fraction)

        self.cancelled.clear()
        try:
            with _collect_warnings(messages):
                failures = run_jobs(
                    plan.jobs,
                    upscaler,
                    None,
                    settings.keep_location,
                    on_progress=report_progress,
                    on_output=output_paths.append,
                )
            messages += failures
        except KeyboardInterrupt:
            messages.append("Stopped.")
        messages.insert(0, f"Upscaled {len(output_paths)} of {len(paths)}.")
        if len(output_paths) > 1:
            output_paths.insert(0, _write_archive(Path(output_directory, "all.zip"), output_paths))
        all_paths = [*paths, *(job.output_path for job in plan.jobs)]
        return BatchResult(output_paths, [format_message(text, all_paths) for text in messages])


def format_message(message: str | EusrError, paths: Sequence[Path]) -> str:
    """Return `message` without the temporary directories of `paths`."""
    text = str(message)
    for directory in {path.parent for path in paths}:
        text = text.replace(f"{directory}{os.sep}", "")
    return text


def _read_with_thumbnail(path: Path) -> tuple[np.ndarray, Image.Image]:
    image = read_image(path)
    step = max(max(image.shape[:2]) // (2 * _OVERVIEW_SIZE), 1)
    thumbnail = preview.to_display_image(image[::step, ::step])
    thumbnail.thumbnail((_OVERVIEW_SIZE, _OVERVIEW_SIZE))
    return image, thumbnail


def _write_archive(archive_path: Path, paths: list[Path]) -> Path:
    with zipfile.ZipFile(archive_path, "x") as archive:
        for path in paths:
            archive.write(path, path.name)
    return archive_path


@contextlib.contextmanager
def _collect_warnings(messages: list[str]) -> Iterator[None]:
    """Append the package's warnings, such as lost transparency, to `messages`."""

    class ListHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger, handler = logging.getLogger("eusr_tf"), ListHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)

"""`load`, and the image-to-image function that it returns."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Generator, Sequence
from typing import Literal, get_args

import numpy as np
from PIL import Image

from eusr_tf.config import get_default_scale
from eusr_tf.errors import EusrError
from eusr_tf.images import array
from eusr_tf.images.array import ImageStream
from eusr_tf.images.pillow import as_pillow_image
from eusr_tf.images.reading import MAX_PIXELS, TOO_LARGE, from_pillow
from eusr_tf.inference import grain
from eusr_tf.inference.backends.base import Backend, ProgressCallback
from eusr_tf.inference.channels import PixelFormat
from eusr_tf.inference.model_spec import Model, ModelSpec, resolve_model
from eusr_tf.inference.sizes import MAX_SCALE, MaxSize, compute_output_size, parse_max_size
from eusr_tf.inference.tile_renderer import Denoise, TileRenderer
from eusr_tf.inference.tiled_pass import render_tiles

AlphaMode = Literal["transparency", "separate"]

_open_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Upscaler:
    """Upscales a Pillow image, or any array that `read_image` returns, and keeps its mode.

    The fields are the arguments of `load`. Threads may share an instance.
    """

    model: ModelSpec | Backend | None  # None is bicubic.
    scale: float | MaxSize
    self_ensemble: bool = False
    tile: int | None = None
    denoise: Denoise = 1
    dpi: float | None = None
    preserve_tone: bool = False
    alpha: AlphaMode = "transparency"
    wrap: bool = False
    _backends: dict[tuple[str, int], Backend | None] = dataclasses.field(
        default_factory=dict, repr=False
    )

    def __post_init__(self) -> None:
        if self.tile is not None and self.tile < 8:
            raise EusrError(f"`tile={self.tile}` is too small. Use 8 or more.")
        if self.alpha not in get_args(AlphaMode):
            raise EusrError(f"`alpha={self.alpha}` is unknown. Use transparency or separate.")
        if self.dpi is not None and not 2 <= self.dpi <= 65_535:
            raise EusrError(f"`dpi={self.dpi:g}` is out of range. Use 2 to 65535.")

    def open_network(self) -> Backend | None:
        """Return the smallest branch of the model that reaches `scale`, or else its largest.

        The first call for each branch is slow. Interpolation has no network, and gives None.
        """
        if not isinstance(self.model, ModelSpec):
            return self.model
        scales = self.model.scales
        scale = get_default_scale(scales) if isinstance(self.scale, MaxSize) else self.scale
        branch = next((branch for branch in scales if branch >= scale), scales[-1])
        if (key := (self.model.digest, branch)) not in self._backends:
            with _open_lock:
                if key not in self._backends:
                    self._backends[key] = self.model.open(branch)
        return self._backends[key]

    network = property(open_network)

    def __call__[AnyImage: (np.ndarray, Image.Image)](
        self,
        image: AnyImage,
        progress: ProgressCallback = lambda fraction: None,
        *,
        scale: float | None = None,
        width: int | None = None,
        height: int | None = None,
        fit: str | tuple[int, int] | None = None,
    ) -> AnyImage:
        """Return `image` upscaled.

        `progress` receives each newly finished fraction of the work, possibly in another thread.
        `scale`, `width`, `height` and `fit` override the size that `load` was given.
        """
        target = parse_max_size(scale, width, height, fit)
        if target or scale is not None:
            resized = dataclasses.replace(self, scale=target or validate_scale(None, scale))
            return resized(image, progress)
        if isinstance(image, Image.Image):
            return as_pillow_image(self(from_pillow(image), progress))
        return self.upscale_crop(image, image, progress)

    def upscale_crop(
        self,
        crop: np.ndarray,
        image: np.ndarray,
        progress: ProgressCallback = lambda fraction: None,
    ) -> np.ndarray:
        """Return `crop` upscaled with the pixel format and the noise floor of the full `image`."""
        stream = self.upscale_to_stream(crop, progress, streaming=False, full_image=image)
        (output,) = stream.parts
        output = output.reshape(*stream.shape[:2], *np.shape(crop)[2:])
        has_metadata = isinstance(crop, array.ImageArray)
        return array.attach_metadata(output, stream.metadata) if has_metadata else output

    def upscale_to_stream(
        self,
        image: np.ndarray,
        progress: ProgressCallback,
        *,
        streaming: bool = True,
        full_image: np.ndarray | None = None,
    ) -> ImageStream:
        """Return `image` upscaled lazily, in strips if `streaming` and otherwise in one part."""
        pixels = array.to_channels_last(image)
        height, width, channel_count = pixels.shape
        if height * width > MAX_PIXELS:
            raise EusrError(f"The image {TOO_LARGE}")
        size = compute_output_size(height, width, self.scale)
        metadata = array.get_metadata(image).to_upscaled(size[0] / height, size[1] / width)
        if self.dpi:
            dpi_x, dpi_y = array.get_metadata(image).dpi or (1, 1)  # Pixels may not be square.
            metadata = dataclasses.replace(metadata, dpi=(self.dpi, self.dpi * dpi_y / dpi_x))
        renderer = self._make_renderer(pixels, image if full_image is None else full_image)
        parts = self._run_passes(renderer, size, progress, streaming)
        return ImageStream((*size, channel_count), pixels.dtype, metadata, parts)

    def _make_renderer(self, pixels: np.ndarray, full_image: np.ndarray) -> TileRenderer:
        """Return the renderer of the first pass over `pixels`, with `full_image`'s statistics."""
        pixel_format = PixelFormat.from_array(np.asanyarray(full_image))
        is_inpainted = pixel_format.has_alpha and self.alpha == "transparency"
        noise_floors = []
        if self.denoise == "auto":
            mosaic = grain.sample_patches(array.to_channels_last(full_image))
            visible = mosaic[..., -1:] > 0 if is_inpainted else None
            noise_floors = [
                grain.MIN_NOISE_FLOOR
                if pixel_format.is_alpha(group)
                else grain.estimate_noise_floor(pixel_format.extract_group(mosaic, group), visible)
                for group in pixel_format.groups
            ]
        return TileRenderer(
            pixels=pixels,
            pixel_format=pixel_format,
            network=self.open_network(),
            is_nearest=isinstance(self.model, ModelSpec) and self.model.digest == "nearest",
            is_inpainted=is_inpainted,
            noise_floors=noise_floors,
            denoise=self.denoise,
            preserve_tone=self.preserve_tone,
            self_ensemble=self.self_ensemble,
            wrap=self.wrap,
        )

    def _run_passes(
        self,
        renderer: TileRenderer,
        output_size: tuple[int, int],
        progress: ProgressCallback,
        streaming: bool,
    ) -> Generator[np.ndarray]:
        """Yield the output. Above the network's scale, the network runs again on its own output.

        The last pass has the full scale, so that the earlier passes are small.
        """
        input_size = renderer.pixels.shape[:2]
        if isinstance(self.scale, MaxSize) and output_size == input_size:
            yield renderer.pixels.copy()
            return
        scale, sizes = renderer.network.scale if renderer.network else 1, [output_size]
        while scale > 1 and any(np.greater(sizes[0], np.multiply(input_size, scale))):
            sizes.insert(0, (math.ceil(sizes[0][0] / scale), math.ceil(sizes[0][1] / scale)))
        total_area = sum(map(math.prod, (input_size, *sizes[:-1])))

        def report_progress(fraction: float) -> None:
            progress(fraction * math.prod(renderer.pixels.shape[:2]) / total_area)

        for size in sizes[:-1]:
            (pixels,) = render_tiles(renderer, size, self.tile, report_progress, streaming=False)
            noise_floors = [grain.MIN_NOISE_FLOOR] * len(renderer.noise_floors)  # It is denoised.
            renderer = dataclasses.replace(renderer, pixels=pixels, noise_floors=noise_floors)
        yield from render_tiles(renderer, output_size, self.tile, report_progress, streaming)


def load(
    model: Model | None = None,
    *,
    scale: float | None = None,
    width: int | None = None,
    height: int | None = None,
    fit: str | tuple[int, int] | None = None,
    dpi: float | None = None,
    denoise: Denoise | None = None,
    preserve_tone: bool = True,
    alpha: AlphaMode = "transparency",
    wrap: bool = False,
    perception: float | None = None,
    self_ensemble: bool = False,
    tile: int | None = None,
    plugins: Sequence[str] = (),
    fast_path: bool = True,
) -> Upscaler:
    """Return a function that upscales an array or a Pillow image to one of the same type.

    Args:
        model: "photo" (the default), another bundled name, "bicubic", "nearest", a run, a file or
            a Keras model, whose weights are copied now.
        scale: Any factor from 1 to 16. By default 4, or the model's own if it has another.
        width: The output width, instead of `scale`. A larger image is returned unchanged.
        height: The output height. With `width`, the output fits within both.
        fit: Both at once, as "3840x2160" or (3840, 2160).
        dpi: The print resolution in the output's metadata.
        denoise: From 0, which keeps the input's noise, to 1, the model's own output; or "auto",
            which keeps the texture above the noise floor. By default "auto" for "photo", else 1.
        preserve_tone: Keep the local mean of each channel within 3 of the input's.
        alpha: "transparency", or "separate" to keep the colors under transparent pixels.
        wrap: Continue the image at its opposite border, so that a tiling texture stays seamless.
        perception: From 0, the generator that `model` started from, to 1, `model` itself.
            "sharp" and "pcl" started from "psnr". With no model, it blends "pcl".
        self_ensemble: Average the outputs of the eight flips and rotations.
        tile: The side length of a tile, in input pixels. By default it follows from the model.
        plugins: The modules that a model file may name.
        fast_path: Use the faster convolution on a CPU.
    """
    max_size = parse_max_size(scale, width, height, fit)
    denoise = resolve_denoise(denoise, model, perception)
    model_spec = resolve_model(model, perception=perception, plugins=plugins, fast_path=fast_path)
    target = max_size or validate_scale(model_spec, scale)
    upscaler = Upscaler(
        model_spec, target, self_ensemble, tile, denoise, dpi, preserve_tone, alpha, wrap
    )
    upscaler.open_network()
    return upscaler


def resolve_denoise(
    denoise: float | str | None, model: object = None, perception: float | None = None
) -> Denoise:
    """Return `denoise` as "auto" or a number from 0 to 1, or the default of `model` for None."""
    if denoise is None:
        name = model or ("photo" if perception is None else "pcl")
        return "auto" if isinstance(name, str) and name.lower() == "photo" else 1.0
    if str(denoise).lower() == "auto":
        return "auto"
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(denoise) <= 1:
            return float(denoise)
    raise EusrError(f"`denoise={denoise}` is not valid. Use auto, or a number from 0 to 1.")


def validate_scale(model_spec: ModelSpec | None, scale: float | None) -> float:
    """Return `scale` if it is in range, or the default scale of `model_spec` for None."""
    if scale is None:
        return get_default_scale(model_spec.scales if model_spec else (4,))
    if not 1 <= scale <= MAX_SCALE:
        raise EusrError(f"`scale={scale:g}` is out of range. Use 1 to {MAX_SCALE}.")
    return scale

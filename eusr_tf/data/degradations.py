"""Degradation models, which make an LR patch with blur, resampling, noise and compression.

Each built-in model maps a clean uint8 `(lr, hr)` pair to a uint8 LR patch. docs/data.md lists
the distributions. Resumed runs depend on the order of the random draws.
"""

import io
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter

from eusr_tf import plugins
from eusr_tf.data.pairs import UINT16_PER_LEVEL, to_float
from eusr_tf.errors import EusrError
from eusr_tf.images.resize import quantize
from eusr_tf.specs import parse_spec

_KERNELS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.BILINEAR,
    Image.Resampling.LANCZOS,
    Image.Resampling.BOX,
)
_VALIDATION_DRAWS = 8


def degrade_mild(lr: np.ndarray, hr: np.ndarray, rng: Generator) -> np.ndarray:
    """Return `lr` as a good photo that was saved as JPEG."""
    if rng.random() < 0.3:
        lr = _resize(_blur(hr, rng.uniform(0, 0.4) * len(hr) / len(lr)), lr.shape, rng)
    if rng.random() < 0.3:
        channel_count = rng.choice([1, 3])
        lr = quantize(lr + rng.normal(0, rng.uniform(0, 5), (*lr.shape[:2], channel_count)))
    return _compress(lr, "JPEG", 50, rng) if rng.random() < 0.85 else lr


def degrade_wide(lr: np.ndarray, hr: np.ndarray, rng: Generator) -> np.ndarray:
    """Return `lr` as anything up to a soft, noisy photo that was resized and saved twice."""
    shape, scale = lr.shape, len(hr) / len(lr)
    is_blurred, is_second_order = rng.random() < 0.6, rng.random() < 0.4
    if is_blurred:
        hr = _blur(hr, rng.uniform(0, 1.1 if rng.random() < 0.2 else 0.65) * scale)
    if is_blurred or is_second_order:
        factor = np.exp(rng.uniform(np.log(0.65), np.log(1.6))) if is_second_order else 1
        lr = _resize(hr, (round(shape[0] * factor), round(shape[1] * factor)), rng)
    if rng.random() < 0.55:
        lr = _add_noise(lr, 22, rng, int(rng.choice([1, 3])), correlation_probability=0.3)
    if is_second_order:
        lr = _compress(lr, "JPEG", 45, rng) if rng.random() < 0.5 else lr
        lr = _resize(lr, shape, rng)
    return _compress(lr, "JPEG", 35, rng) if rng.random() < 0.75 else lr


def degrade_realistic(lr: np.ndarray, hr: np.ndarray, rng: Generator) -> np.ndarray:
    """Return `lr` clean (10%), lightly degraded (25%) or heavily degraded (65%)."""
    shape, scale, severity = lr.shape, len(hr) / len(lr), rng.random()

    def blur(image: np.ndarray, sigma: float) -> np.ndarray:
        return _blur(image, sigma * scale, rng.uniform(1, 1.6) if rng.random() < 0.3 else 1)

    def resize(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
        # The box kernel shifts the image by a fraction of a pixel unless the ratio is an integer.
        is_integer_ratio = image.shape[0] % size[0] == image.shape[1] % size[1] == 0
        return _resize(image, size, rng, _KERNELS if is_integer_ratio else _KERNELS[:3])

    def add_noise(image: np.ndarray, max_sigma: float) -> np.ndarray:
        # Gray, correlated noise resembles texture: too much teaches a network to erase texture.
        channel_count = 1 if rng.random() < 0.35 else 3
        return _add_noise(image, max_sigma, rng, channel_count, correlation_probability=0.2)

    if severity < 0.10:
        return lr
    if severity < 0.35:
        lr = resize(blur(hr, rng.uniform(0, 0.35)) if rng.random() < 0.4 else hr, shape)
        lr = add_noise(lr, 4) if rng.random() < 0.25 else lr
        lr = _sharpen(lr, rng) if rng.random() < 0.12 else lr
        return _compress(lr, "JPEG", 55, rng) if rng.random() < 0.8 else lr
    if rng.random() < 0.7:
        hr = blur(hr, rng.uniform(0.65, 1.3) if rng.random() < 0.2 else rng.uniform(0, 0.65))
    is_second_order = rng.random() < 0.5
    factor = 2 ** rng.uniform(-1, 1) if is_second_order else 1
    lr = resize(hr, (round(shape[0] * factor), round(shape[1] * factor)))
    lr = add_noise(lr, 20) if rng.random() < 0.55 else lr
    lr = _sharpen(lr, rng) if rng.random() < 0.15 else lr
    if is_second_order:
        lr = resize(_compress(lr, "JPEG", 35, rng) if rng.random() < 0.5 else lr, shape)
        lr = add_noise(lr, 8) if rng.random() < 0.2 else lr
    draw = rng.random()
    return _compress(lr, "WEBP" if draw < 0.05 else "JPEG", 30, rng) if draw < 0.75 else lr


DEGRADATIONS = {"mild": degrade_mild, "wide": degrade_wide, "realistic": degrade_realistic}


class Degradation:
    """The built-in model or the plugin function that the spec `damage` names."""

    def __init__(self, damage: str) -> None:
        self.spec = parse_spec(damage, "`damage`")
        if plugins.is_plugin_name(self.spec.name):
            self._plugin = plugins.bind_plugin_function(self.spec, "`damage`", "hr", "scale", "rng")
        elif self.spec.name not in DEGRADATIONS or self.spec.arguments:
            raise EusrError(
                f"`damage`: {self.spec} is unknown. Choose one of {', '.join(DEGRADATIONS)}, which "
                "take no arguments, or give a function of (hr, scale, rng) as MODULE.FUNCTION."
            )

    def __call__(
        self, lr: np.ndarray, hr: np.ndarray, rng: Generator, *, is_lr_file: bool = False
    ) -> np.ndarray:
        """Return the degraded LR patch of the clean pair `(lr, hr)`, in the dtype of `lr`.

        If `is_lr_file`, `lr` comes from the user's file and must be used, so the model degrades
        it at scale 1. The models work in 8 bits, as the codecs do.
        """
        clean = _to_uint8(lr)
        source = clean if is_lr_file else _to_uint8(hr)
        degrade = DEGRADATIONS.get(self.spec.name, self._call_plugin)
        degraded = degrade(clean, source, rng).astype(lr.dtype)
        return degraded * UINT16_PER_LEVEL if lr.dtype == np.uint16 else degraded

    def validate(self, patch_size: int, scales: Sequence[int]) -> None:
        """Raise EusrError if a plugin gives an invalid patch of `patch_size` at any of `scales`."""
        if self.spec.name in DEGRADATIONS:
            return
        rng = np.random.default_rng(0)
        for scale in scales:
            hr = rng.integers(0, 256, (patch_size * scale, patch_size * scale, 3), np.uint8)
            for _ in range(_VALIDATION_DRAWS):
                self(hr[::scale, ::scale], hr, rng)

    def _call_plugin(self, lr: np.ndarray, hr: np.ndarray, rng: Generator) -> np.ndarray:
        """Return the plugin's LR patch for `hr`, after checking it against the clean `lr`."""
        scale = len(hr) // len(lr)
        result = self._plugin(hr.copy(), scale, rng)  # A copy, which it may modify in place.
        if isinstance(result, np.ndarray):
            if result.dtype == np.uint8 and result.shape == lr.shape:
                return result
            actual = f"a {result.dtype} array of shape {result.shape}"
        else:
            actual = f"an object of type {type(result).__name__}"
        raise EusrError(
            f"`damage`: {self.spec} returned {actual} for hr.shape={hr.shape} and scale={scale}. "
            f"It must return a uint8 NumPy array of shape {lr.shape}."
        )


def _to_uint8(image: np.ndarray) -> np.ndarray:
    return image if image.dtype == np.uint8 else quantize(to_float(image))


def _blur(image: np.ndarray, sigma: float, anisotropy: float = 1) -> np.ndarray:
    """Apply a Gaussian of `sigma * anisotropy` along x and `sigma / anisotropy` along y."""
    gaussian = ImageFilter.GaussianBlur((sigma * anisotropy, sigma / anisotropy))
    return np.asarray(Image.fromarray(image).filter(gaussian))


def _sharpen(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply a random unsharp mask to `image`, which adds ringing."""
    mask = ImageFilter.UnsharpMask(rng.uniform(0.6, 1.5), int(rng.integers(30, 120)), threshold=0)
    return np.asarray(Image.fromarray(image).filter(mask))


def _resize(
    image: np.ndarray, shape: Sequence[int], rng: Generator, kernels: Sequence[int] = _KERNELS
) -> np.ndarray:
    """Resize `image` to the height and width in `shape`, with a random one of `kernels`."""
    kernel = kernels[int(rng.integers(len(kernels)))]
    return np.asarray(Image.fromarray(image).resize((shape[1], shape[0]), kernel))


def _add_noise(
    image: np.ndarray,
    max_sigma: float,
    rng: Generator,
    channel_count: int,
    correlation_probability: float,
) -> np.ndarray:
    """Add Gaussian noise of up to `max_sigma` to `image`. A `channel_count` of 1 makes it gray."""
    noise = rng.standard_normal((*image.shape[:2], channel_count))
    if rng.random() < correlation_probability:
        sigma = rng.uniform(0.4, 0.9)
        noise = gaussian_filter(noise, (sigma, sigma, 0))
        noise *= 0.7 / noise.std()
    if rng.random() < 0.3:  # Signal-dependent, like shot noise.
        noise = noise * np.sqrt(image / 128 + 0.05)
    return quantize(image + noise * max_sigma * rng.random() ** 2)


def _compress(image: np.ndarray, codec: str, min_quality: int, rng: Generator) -> np.ndarray:
    """Encode and decode `image` with `codec`, "JPEG" or "WEBP", at `min_quality` to 96."""
    top, left = rng.integers(16, size=2)  # A cropped photo has its block grid at any offset.
    padded = Image.fromarray(np.pad(image, [(top, 0), (left, 0), (0, 0)], "reflect"))
    quality, buffer = int(rng.integers(min_quality, 97)), io.BytesIO()
    options = {"subsampling": 2 if rng.random() < 0.8 else 0} if codec == "JPEG" else {"method": 0}
    padded.save(buffer, codec, quality=quality, **options)
    return np.asarray(Image.open(buffer))[top:, left:]

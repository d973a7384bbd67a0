"""The samples of a test set: their paths, which are checked from headers, and their pixels."""

import collections
import dataclasses
import logging
from pathlib import Path, PurePosixPath
from typing import Any

from eusr_tf.data.discovery.paired_paths import PairingResult, find_pairs, list_images
from eusr_tf.data.discovery.path_parser import get_directory_role
from eusr_tf.data.discovery.scan import describe_size_mismatch
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count
from eusr_tf.images.reading import read_header, read_rgb
from eusr_tf.images.resize import downsample_bicubic, mod_crop
from eusr_tf.storage.digests import compute_pixel_digest

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SamplePaths:
    name: str
    hr: Path | None = None
    lr: Path | None = None
    sr: Path | None = None


@dataclasses.dataclass
class SampleImages:
    """The RGB arrays of a sample. An image that the sample lacks is None."""

    paths: SamplePaths
    hr: Any
    lr: Any
    sr: Any

    def crop_to_scale(self, scale: int) -> None:
        """Crop the HR and SR images to a multiple of `scale`, if there is an HR image."""
        if self.hr is None:
            return
        # A PNG file can specify its orientation after its pixels, where no header check sees it.
        if self.sr.shape not in (self.hr.shape, mod_crop(self.hr, scale).shape):
            raise EusrError(
                f"{self.paths.sr or self.paths.lr} does not match the size of {self.paths.hr} "
                "with EXIF orientation applied. Rotate one of them."
            )
        self.hr, self.sr = mod_crop(self.hr, scale), mod_crop(self.sr, scale)

    def compute_digests(self) -> dict[str, str | None]:
        """Return the pixel digests, as the score file's `sources` lists them."""
        images = {"hr_pixels": self.hr, "lr_pixels": self.lr, "sr_pixels": self.sr}
        return {key: None if x is None else compute_pixel_digest(x) for key, x in images.items()}


def read_sample(paths: SamplePaths, scale: int, *, keep_depth: bool = True) -> SampleImages:
    """Return the images at `paths`. With no LR or SR file, HR is downsampled by `scale`."""
    files = paths.hr, paths.lr, paths.sr
    images = SampleImages(paths, *(x and read_rgb(x, keep_depth=keep_depth) for x in files))
    if paths.sr:
        images.crop_to_scale(scale)
    elif paths.hr:
        images.hr = mod_crop(images.hr, scale)
        if not paths.lr:
            images.lr = downsample_bicubic(images.hr, scale)
    return images


def find_samples(
    hr: Path | None, lr: Path | None, sr: Path | None, scale: int
) -> list[SamplePaths]:
    """Return the samples in the directories `hr`, `lr` and `sr`. One error lists every mismatch."""
    if hr is None:
        role, directory = ("sr", sr) if sr else ("lr", lr)
        assert directory is not None
        pairing = PairingResult()
        files = list_images(directory, f"`{role}`", pairing.skipped_files, role)
        image_count = format_count(len(files), "image")
        pairing.summary = f"Found {image_count} in {directory}, and no HR images."
        samples = [SamplePaths(_remove_suffix(file.name), **{role: file.path}) for file in files]
    else:
        pairing = find_pairs(hr, "`hr`", (scale,), lr=lr, sr=sr, scoring=True)
        names = _remove_hr_directory([source.name for source in pairing.sources])
        samples = [
            SamplePaths(_remove_suffix(name), source.hr, source.lr.get(scale), source.sr)
            for name, source in zip(names, pairing.sources, strict=True)
        ]
    name_counts = collections.Counter(sample.name.casefold() for sample in samples)
    for sample in samples:
        if name_counts[sample.name.casefold()] > 1:
            path = sample.hr or sample.lr or sample.sr
            pairing.errors.append(f"{path}: another image has the same name")
        elif error := _find_size_error(sample, scale):
            pairing.errors.append(error)
    pairing.raise_or_log()
    if scale == 1 and not (samples[0].lr or samples[0].sr):
        log.warning("At `scale=1` the inputs are the HR images. Give degraded inputs as `lr`.")
    return samples


def _remove_suffix(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _remove_hr_directory(names: list[str]) -> list[str]:
    """Return `names` without a common HR directory, so that a set and its HR directory agree."""
    root = names[0].partition("/")[0]
    if get_directory_role(root) == "hr" and all(name.startswith(f"{root}/") for name in names):
        return [name.removeprefix(f"{root}/") for name in names]
    return names


def _find_size_error(sample: SamplePaths, scale: int) -> str | None:
    """Return a message if the files of `sample` are unreadable or do not match at `scale`."""
    try:
        headers = [path and read_header(path) for path in (sample.hr, sample.lr, sample.sr)]
    except EusrError as error:
        return str(error)
    hr, lr, sr = ((header.height, header.width) if header else None for header in headers)
    if hr and lr and (mismatch := describe_size_mismatch(hr, lr, scale)):
        return f"{sample.lr}: {mismatch}"
    if hr and sr and sr not in (hr, tuple(length // scale * scale for length in hr)):
        return f"{sample.sr}: it is {sr[1]}x{sr[0]}, but {sample.hr} is {hr[1]}x{hr[0]}"
    if hr and not sr and min(hr) < scale:
        return f"{sample.hr}: it is smaller than one LR pixel"
    return None

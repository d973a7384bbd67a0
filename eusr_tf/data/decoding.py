"""Decodes a directory's files, or DIV2K's records, into cached `ImagePair`s."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from eusr_tf.data import div2k
from eusr_tf.data.cache import CacheItem, compute_key, load_cached
from eusr_tf.data.discovery.paired_paths import PairingResult
from eusr_tf.data.discovery.scan import describe_size_mismatch
from eusr_tf.data.pairs import ImagePair
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count
from eusr_tf.images.reading import read_rgb
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.parallel import map_in_threads
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.digests import compute_file_digest
from eusr_tf.storage.files import read_permissions

log = logging.getLogger(__name__)


def decode_directory(root: Path, pairing: PairingResult, scales: Sequence[int]) -> list[ImagePair]:
    """Return the images of `pairing`, found under `root`, with an LR image for each of `scales`.

    Unreadable files and size mismatches are added to `pairing.errors`.
    """
    sources, slot = pairing.sources, str(root.resolve())
    hr_images, hr_digests = _decode_files(slot, "HR", [source.hr for source in sources])
    lr_images, lr_digests = {}, {}
    for scale in scales:
        paths = [source.lr.get(scale) for source in sources]
        decoded, lr_digests[scale] = _decode_files(slot, f"x{scale}", paths)
        unpaired = [None if path else hr for hr, path in zip(hr_images, paths, strict=True)]
        contents = hr_digests, [isinstance(hr, np.ndarray) for hr in unpaired]
        downsampled = _downsample_images(slot, contents, unpaired, scale)
        lr_images[scale] = [(decoded if path else downsampled)[i] for i, path in enumerate(paths)]

    pairs = []
    for index, (source, hr) in enumerate(zip(sources, hr_images, strict=True)):
        items = {scale: lr_images[scale][index] for scale in scales}
        pairing.errors += [item for item in (hr, *items.values()) if isinstance(item, str)]
        if not isinstance(hr, np.ndarray):
            continue
        lr = {scale: item for scale, item in items.items() if isinstance(item, np.ndarray)}
        for scale in source.lr.keys() & lr.keys():
            if mismatch := describe_size_mismatch(hr.shape, lr[scale].shape, scale):
                pairing.errors.append(f"{source.lr[scale]}: {mismatch}")
        digest = compute_key(hr_digests[index], *(lr_digests[s][index] for s in sorted(source.lr)))
        pairs.append(
            ImagePair(
                source.name,
                hr,
                lr,
                source.in_validation_split,
                digest,
                lr_file_scales=frozenset(source.lr),
                permissions=read_permissions(source.hr, *source.lr.values()),
            )
        )
    return pairs


def decode_div2k(scales: Sequence[int]) -> list[ImagePair]:
    """Return DIV2K's training and validation images, with an LR image for each of `scales`."""
    builder = div2k.prepare_builder()
    import_tensorflow()

    def load_feature(split: str, feature: str) -> list[Any]:
        read_images = functools.partial(div2k.iter_images, builder, split, feature)
        return load_cached(f"{builder.data_dir} {split} {feature}", split, read_images)

    pairs = []
    for split in ("train", "validation"):
        slot, hr_images = f"{builder.data_dir} {split}", load_feature(split, "hr")
        lr_images = {s: _downsample_images(slot, slot, hr_images, s) for s in scales if s != 4}
        if 4 in scales:
            lr_images[4] = load_feature(split, "lr")
        for index, hr in enumerate(hr_images):
            name, lr = f"{split}/{index}", {scale: lr_images[scale][index] for scale in scales}
            # The archives are verified by hash, so a version of the set has fixed contents.
            digest = compute_key(builder.info.full_name, name)
            pairs.append(ImagePair(name, hr, lr, split == "validation", digest))
    log.info("Found %s in DIV2K. Its LR images are bicubic.", format_count(len(pairs), "HR image"))
    return pairs


def _decode_files(
    slot: str, label: str, paths: list[Path | None]
) -> tuple[list[CacheItem], list[str | None]]:
    """Return the decoded images and the file digests of `paths`."""
    digests = list(map_in_threads(_hash_file, paths))
    return _map_cached(slot, label, digests, _decode_file, paths), digests


def _hash_file(path: Path | None) -> str | None:
    """Return the digest of the contents of `path`, since a copy can preserve size and time."""
    try:
        return compute_file_digest(path) if path else None
    except OSError as error:
        return str(error)  # Decoding reports it.


def _decode_file(path: Path) -> CacheItem:
    """Return the pixels of `path` at its own bit depth, or the error message."""
    try:
        return read_rgb(path, keep_depth=True)
    except EusrError as error:
        return str(error)
    except MemoryError:
        raise EusrError(
            f"There is not enough memory to decode {path}. Close other programs and try again, "
            "or split the image into tiles."
        ) from None


def _downsample_images(slot: str, contents: object, images: list[Any], scale: int) -> list[Any]:
    """Return the bicubic LR image at `scale` of each array in `images`, and None for the rest."""
    inputs = [
        image if isinstance(image, np.ndarray) and min(image.shape[:2]) >= scale else None
        for image in images
    ]
    if scale == 1:
        return inputs
    downsample = functools.partial(downsample_bicubic, scale=scale)
    return _map_cached(slot, f"bicubic x{scale}", contents, downsample, inputs)


def _map_cached(
    slot: str, label: str, contents: object, function: Callable[..., CacheItem], inputs: list[Any]
) -> list[CacheItem]:
    """Return `function` of each of `inputs` that is not None, through `load_cached`."""
    if all(value is None for value in inputs):
        return inputs

    def make_items() -> Iterable[CacheItem]:
        items = map_in_threads(lambda value: None if value is None else function(value), inputs)
        return tqdm(items, f"Preparing {label}", len(inputs), leave=False, disable=None)

    return load_cached(f"{slot} {label}", contents, make_items)

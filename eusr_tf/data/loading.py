"""Loads a directory or DIV2K, and splits it into training and validation pairs."""

import collections
import logging
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eusr_tf.data.benchmarks import locate_set
from eusr_tf.data.cache import compute_key
from eusr_tf.data.decoding import decode_directory, decode_div2k
from eusr_tf.data.discovery.paired_paths import find_pairs
from eusr_tf.data.pairs import ImagePair
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count, format_list

log = logging.getLogger(__name__)

RECORDED_DIGEST_LENGTH = 12  # The prefix of `ImagePair.digest` that a checkpoint stores.

_MIN_LR_SIDE_LENGTH = 4  # Of a patch or a validation image.
_IMAGES_PER_VALIDATION_IMAGE = 5  # At most a fifth of a directory is held out.


def load_pairs(
    data: str | Path | None,
    scales: tuple[int, ...],
    patch_size: int,
    validation_images: int,
    *,
    hr: str | Path | None = None,
    lr: str | Path | None = None,
    validation_data: str | Path | None = None,
    recorded: Mapping[str, Any] | None = None,
    label: str = "`data`",
) -> tuple[list[ImagePair], list[ImagePair]]:
    """Return the training and validation pairs. One error lists every file that is unusable.

    Args:
        data: "div2k" or a directory.
        scales: The scales for which each pair gets an LR image.
        patch_size: The side length of an LR patch. Smaller images are not trained on.
        validation_images: The maximum number of validation images. With 0, none is held out.
        hr: A directory to use instead of `data`, whose LR files are in `lr` if that is given.
        validation_data: A named set or a directory to validate on, instead of a part of `data`.
        recorded: The digests in a resumed run's checkpoint: "training" as a list, and
            "validation" by name. The run keeps that split.
        label: The name of `data` in error messages.
    """
    if lr and not hr:
        raise EusrError("`lr` requires `hr`. Give the directory of the HR images as `hr`.")
    label, hr_patch_size = "`hr`" if hr else label, patch_size * max(scales)
    validation_directory, validation_pairs = None, None
    if validation_data:
        validation_directory = locate_set(validation_data, "`validation_data`")
        validation_pairs = _load_directory(
            validation_directory, "`validation_data`", scales, 0, scoring=True
        )
    if not hr and data == "div2k":
        pairs = decode_div2k(scales)
    else:
        root = Path(os.path.expanduser(hr or data or ""))
        lr = Path(os.path.expanduser(lr)) if lr else None
        pairs = _load_directory(
            root, label, scales, hr_patch_size, lr=lr, excluded=validation_directory
        )
    usable = _select_large_enough(pairs, patch_size, max(scales), label)

    recorded = recorded or {"training": [], "validation": {}}
    min_side_length = _MIN_LR_SIDE_LENGTH * max(scales)
    if validation_pairs is None:
        held, validation = _hold_out(pairs, usable, validation_images, min_side_length)
        if recorded["validation"]:
            previous = _find_recorded(pairs, recorded["validation"])
            if [pair.name for pair in previous] != [pair.name for pair in validation]:
                validation = previous
                held = [pair for pair in pairs if pair.in_validation_split]
                held += validation if validation_images else []
        held_names = {pair.name for pair in held}
        candidates = [pair for pair in usable if pair.name not in held_names]
        return _exclude_copies(candidates, held, recorded["training"]) or usable, validation

    validation = _select_validation(validation_pairs, validation_images, min_side_length)
    if recorded["validation"]:
        validation = _find_recorded(validation_pairs, recorded["validation"])
    candidates = [pair for pair in usable if not pair.in_validation_split] or usable
    training = _exclude_copies(candidates, validation_pairs, recorded["training"])
    if not training:
        raise EusrError(
            f"Every training image is also in `validation_data={validation_data}`. Give other "
            "images there, or omit it and pass `validation_images=0` to train on all of them."
        )
    return training, validation


def _load_directory(
    root: Path, label: str, scales: tuple[int, ...], hr_patch_size: int, **options: Any
) -> list[ImagePair]:
    """Return the pairs that `find_pairs` finds with `options`, or raise all of their errors."""
    pairing = find_pairs(root, label, scales, **options)
    pairs = decode_directory(root, pairing, scales)
    if pairing.errors:
        small_images = _describe_small_images(pairs, hr_patch_size)
        pairing.errors += [f"{text} (it would be skipped)" for text in small_images]
    pairing.raise_or_log()
    return pairs


def _describe_small_images(pairs: list[ImagePair], size: int) -> list[str]:
    """Return a message for each of `pairs` whose HR image is smaller than `size` x `size`."""
    return [
        f"{pair.name}: it is {pair.hr.shape[1]}x{pair.hr.shape[0]}, and a patch is {size}x{size}"
        for pair in pairs
        if pair.min_side_length < size
    ]


def _select_large_enough(
    pairs: list[ImagePair], patch_size: int, scale: int, label: str
) -> list[ImagePair]:
    """Return the `pairs` that contain a patch of `patch_size` at `scale`, and log the others."""
    size = patch_size * scale
    usable = [pair for pair in pairs if pair.min_side_length >= size]
    if not usable:
        max_patch_size = max(pair.min_side_length for pair in pairs) // scale
        hint = f"`patch_size={max_patch_size}` or less"
        raise EusrError(
            f"{label}: no image has the {size}x{size} pixels of an x{scale} patch. "
            f"Use {hint if max_patch_size >= _MIN_LR_SIDE_LENGTH else 'larger images'}."
        )
    for text in _describe_small_images(pairs, size):
        log.warning("Skipping %s.", text)
    return usable


def _shuffle_by_name(pairs: Iterable[ImagePair]) -> list[ImagePair]:
    """Return `pairs` in a pseudorandom order that is the same for every phase and seed."""
    return sorted(pairs, key=lambda pair: compute_key(pair.name))


def _hold_out(
    pairs: list[ImagePair], usable: list[ImagePair], count: int, min_side_length: int
) -> tuple[list[ImagePair], list[ImagePair]]:
    """Return the `pairs` to exclude from training, and at most `count` to validate on.

    If none is held out, validation uses the first of the `usable` training pairs.
    """
    shuffled = _shuffle_by_name(pairs)
    held = [pair for pair in shuffled if pair.in_validation_split]
    held = held or shuffled[: min(count, math.ceil(len(pairs) / _IMAGES_PER_VALIDATION_IMAGE))]
    validation = [pair for pair in held if pair.min_side_length >= min_side_length][: count or 2]
    return held, validation or usable[: 1 if count else 2]


def _select_validation(pairs: list[ImagePair], count: int, min_side_length: int) -> list[ImagePair]:
    """Return `count` of `pairs`, or all if `count` is 0, that have at least `min_side_length`."""
    large = [pair for pair in _shuffle_by_name(pairs) if pair.min_side_length >= min_side_length]
    if not large:
        raise EusrError(
            f"`validation_data`: no image has {min_side_length}x{min_side_length} pixels. "
            "Use larger images."
        )
    validation = large[: count or None]
    if len(validation) < len(pairs):
        log.info(
            "Validation uses %d of those %d images. `validation_images` sets how many.",
            len(validation),
            len(pairs),
        )
    return validation


def _find_recorded(pairs: list[ImagePair], digests: Mapping[str, str]) -> list[ImagePair]:
    """Return the `pairs` with `digests`, which are by name. A renamed file is found too."""
    by_digest: dict[str, dict[str, ImagePair]] = collections.defaultdict(dict)
    for pair in pairs:
        by_digest[pair.digest[:RECORDED_DIGEST_LENGTH]][pair.name] = pair
    if missing := [name for name, digest in digests.items() if digest not in by_digest]:
        raise EusrError(
            "This run validates on images that have changed or are no longer in its data: "
            f"{format_list(missing)}. Give the run's own images, so that its scores stay "
            "comparable, or continue from it with `branch_from` and another `run_dir`."
        )
    return [
        by_digest[digest].get(name) or next(iter(by_digest[digest].values()))
        for name, digest in digests.items()
    ]


def _exclude_copies(
    pairs: list[ImagePair], held: list[ImagePair], trained_digests: Iterable[str]
) -> list[ImagePair]:
    """Return the `pairs` whose HR pixels differ from those of every `held` pair.

    A copy with one of `trained_digests` is kept, so that a run that has it resumes exactly.
    """

    def get_middle_row(pair: ImagePair) -> bytes:  # A hash key that avoids reading every image.
        return pair.hr[len(pair.hr) // 2].tobytes()

    held_by_row = collections.defaultdict(list)
    for pair in held:
        held_by_row[get_middle_row(pair)].append(pair.hr)
    trained_digests = set(trained_digests)
    training, excluded_names, retained_names = [], [], []
    for pair in pairs:
        if any(np.array_equal(pair.hr, hr) for hr in held_by_row.get(get_middle_row(pair), [])):
            if pair.digest[:RECORDED_DIGEST_LENGTH] not in trained_digests:
                excluded_names.append(pair.name)
                continue
            retained_names.append(pair.name)
        training.append(pair)
    if excluded_names and training:
        count = format_count(len(excluded_names), "copy")
        log.info("Held out %s of validation images: %s.", count, format_list(excluded_names))
    if retained_names:
        log.warning(
            "This run has trained on copies of its validation images, so its scores are too "
            "good: %s. A new run holds them out.",
            format_list(retained_names),
        )
    return training

"""Rejects pairs whose names do not specify which file is HR, so that no LR file is a target."""

import collections
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eusr_tf.data.discovery.path_parser import ParsedPath, list_pairing_scales
from eusr_tf.errors import EusrError
from eusr_tf.images.reading import read_rgb
from eusr_tf.images.resize import resize

_SAMPLE_COUNT = 3  # The pairs that are decoded for each pair of directories.
_MIN_CORRELATION = 0.8  # Of two thumbnails. A degraded copy is far above it.


def reject_unlabeled_pairs(entries: list[ParsedPath], label: str, scales: Sequence[int]) -> None:
    """Raise EusrError if two of `entries` share a name at an exact size ratio, unless by chance.

    Two cameras can both write an IMG_1.jpg, one of half the other's size. That is chance if the
    images differ and the rest of the directory does not follow the pattern. Equal sizes count
    only if `scales` contains 1.
    """
    file_counts = collections.Counter(entry.path.parent for entry in entries)
    for (hr_directory, lr_directory), pairs in _find_candidates(entries, scales).items():
        hr, lr = pairs[0]
        fills_directory = hr.size != lr.size and len(pairs) == file_counts[lr_directory] > 1
        if not (fills_directory or any(_is_similar(*pair) for pair in pairs[:_SAMPLE_COUNT])):
            continue
        relation, hint = "an exact fraction of its size", f"`hr={hr_directory}` `lr={lr_directory}`"
        if hr.size == lr.size:
            relation, hint = "the same size", f"{hint}, or the reverse"
        if hr_directory == lr_directory:
            hint = "their names the suffixes _HR and _LR, or give two directories as `hr` and `lr`"
        raise EusrError(
            f"{label}: {lr.path} has the name of {hr.path} at {relation}, but nothing marks it as "
            f"an LR image. If such files are pairs, give {hint}. If not, rename or move them."
        )


def _find_candidates(
    entries: list[ParsedPath], scales: Sequence[int]
) -> dict[tuple[Path, Path], list[tuple[ParsedPath, ParsedPath]]]:
    """Return the (HR, LR) `entries` that share a name at an exact size ratio, by directories."""
    by_name = collections.defaultdict(list)
    for entry in entries:
        for name in dict.fromkeys([entry.stem, re.sub(r"([_\-. ][a-z]+|_?x\d)$", "", entry.stem)]):
            by_name[name].append(entry)
    hr_by_lr: dict[ParsedPath, ParsedPath] = {}
    for group in (group for group in by_name.values() if len(group) > 1):
        hr_by_lr_size = {
            (to_integer(entry.size[0] / scale), to_integer(entry.size[1] / scale)): entry
            for to_integer in (math.ceil, round, math.floor)
            for scale in reversed(list_pairing_scales(scales))
            for entry in reversed(group)
            if entry.size
        }
        for entry in group:
            hr = hr_by_lr_size.get(entry.size, entry) if entry.size else entry
            if hr is not entry and (hr.size != entry.size or 1 in scales):
                hr_by_lr[entry] = hr
    candidates = collections.defaultdict(list)
    for lr, hr in hr_by_lr.items():
        candidates[hr.path.parent, lr.path.parent].append((hr, lr))
    return candidates


def _is_similar(first: ParsedPath, second: ParsedPath) -> bool:
    """Return whether the thumbnails of `first` and `second` are strongly correlated."""
    try:
        a, b = (resize(read_rgb(entry.path), (8, 8)).astype(float) for entry in (first, second))
    except EusrError:
        return False  # It is reported with the other unreadable files.
    a, b = a - a.mean(axis=(0, 1)), b - b.mean(axis=(0, 1))
    return bool(np.vdot(a, b) >= _MIN_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))

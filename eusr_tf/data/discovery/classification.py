"""Classifies a directory's images as HR, as LR or as unused."""

import collections
import re
from collections.abc import Callable, Sequence

from eusr_tf.data.discovery.path_parser import (
    ParsedPath,
    find_hr_name,
    get_directory_role,
    is_plain_hr_directory,
)
from eusr_tf.data.discovery.scan import SkippedFiles
from eusr_tf.data.discovery.unlabeled_check import reject_unlabeled_pairs


def skip_entries(
    entries: list[ParsedPath],
    is_skipped: Callable[[ParsedPath], object],
    reason: str,
    skipped_files: SkippedFiles,
) -> list[ParsedPath]:
    """Return `entries` without those that match `is_skipped`, which are recorded with `reason`."""
    skipped_files.add((entry.path for entry in entries if is_skipped(entry)), reason)
    return [entry for entry in entries if not is_skipped(entry)]


def classify_images(
    entries: list[ParsedPath],
    label: str,
    scales: Sequence[int],
    skipped_files: SkippedFiles,
    *,
    scoring: bool,
) -> tuple[list[ParsedPath], list[ParsedPath]]:
    """Return the HR and the LR files among `entries`. See `find_pairs` for the parameters."""
    entries = _select_split(entries, skipped_files, scoring=scoring)
    _apply_directory_roles(entries)
    _apply_scale_suffixes(entries, scales)
    lr_files = [entry for entry in entries if entry.role == "lr"]
    labeled = [entry for entry in entries if entry.role == "hr"]
    keys = {entry.key for entry in labeled}
    stems = {entry.stem for entry in labeled if is_plain_hr_directory(entry.name.split("/")[0])}

    def is_other_version(entry: ParsedPath) -> bool:  # a_SRGAN beside a_HR is a method's output.
        return not entry.role and bool(find_hr_name(entry.key, keys))

    def is_outside(entry: ParsedPath) -> bool:
        is_unlabeled_beside_hr = bool(stems) and not entry.role
        return is_unlabeled_beside_hr and bool(
            lr_files or scoring or find_hr_name(entry.stem, stems)
        )

    hr_files = [entry for entry in entries if entry.role != "lr"]
    reason = "with the name of a file that is marked as HR"
    hr_files = skip_entries(hr_files, is_other_version, reason, skipped_files)
    hr_files = skip_entries(hr_files, is_outside, "outside the HR directory", skipped_files)
    reject_unlabeled_pairs(hr_files if lr_files else entries, label, scales)
    # Files of one name stay together. A run's patches depend on this order.
    indices = {key: index for index, key in enumerate(dict.fromkeys(e.key for e in hr_files))}
    return sorted(hr_files, key=lambda entry: indices[entry.key]), lr_files


def _select_split(
    entries: list[ParsedPath], skipped_files: SkippedFiles, *, scoring: bool
) -> list[ParsedPath]:
    """Return `entries` without the files that DIV2K and RealSR include for another purpose."""
    top_names = {entry.name.partition("/")[0] for entry in entries}
    prefixes = [match[1] for name in top_names if (match := re.fullmatch(r"(DIV2K_.*)_HR", name))]
    if prefixes:
        used = re.compile(rf"({'|'.join(map(re.escape, prefixes))})_(HR|LR_bicubic)/(?!X\d_sub/)")
        reason = "outside DIV2K's HR and LR_bicubic directories"
        entries = skip_entries(entries, lambda e: not used.match(e.name), reason, skipped_files)
    unused_split = "train" if scoring else "test"
    if {entry.split for entry in entries} - {None, unused_split}:
        reason = f"of the {unused_split} split"
        entries = skip_entries(entries, lambda e: e.split == unused_split, reason, skipped_files)
    return entries


def _apply_directory_roles(entries: list[ParsedPath]) -> None:
    """Mark LR/a_HR.png as LR if all `entries` in its directory are so, as copies keep names."""
    by_directory = collections.defaultdict(list)
    for entry in entries:
        by_directory[entry.path.parent].append(entry)
    for directory, group in by_directory.items():
        role = get_directory_role(directory.absolute().name)
        if role and all(entry.suffix_role not in (None, role) for entry in group):
            for entry in group:
                entry.role = role


def _apply_scale_suffixes(entries: list[ParsedPath], scales: Sequence[int]) -> None:
    """Mark ax4.png as LR if a.png is among `entries` and is larger, and ax1.png at scale 1."""
    by_key = {entry.key: entry for entry in entries if entry.role != "lr"}
    for entry in (entry for entry in entries if entry.role is None):
        hr = by_key.get(re.sub(r"[_\-]*x\d$", "", entry.key), entry)
        if hr is entry:
            continue
        is_smaller = not (entry.size and hr.size) or entry.size < hr.size
        if is_smaller or (1 in scales and entry.key.endswith("x1")):
            entry.role = "lr"

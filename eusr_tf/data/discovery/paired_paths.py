"""Pairs files for training and for scoring. docs/data.md specifies the rules."""

import collections
import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from eusr_tf.data.discovery.classification import classify_images, skip_entries
from eusr_tf.data.discovery.name_matching import (
    LrFiles,
    NameMatches,
    match_names,
    select_lr_files,
    select_match,
)
from eusr_tf.data.discovery.path_parser import ParsedPath, is_for_one_scale
from eusr_tf.data.discovery.scan import SkippedFiles, scan_images
from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count, format_list
from eusr_tf.images.provenance import has_output_marker

log = logging.getLogger(__name__)


@dataclasses.dataclass
class PairedPaths:
    """An `hr` file with its `lr` files by scale, or with its `sr` file."""

    name: str  # The HR file's path relative to the directory that was given.
    hr: Path
    lr: dict[int, Path] = dataclasses.field(default_factory=dict)
    sr: Path | None = None
    in_validation_split: bool = False  # The data set's own split, such as DIV2K_valid_HR.


@dataclasses.dataclass
class PairingResult:
    """The paired files. The caller adds its own `errors`, and then calls `raise_or_log`."""

    sources: list[PairedPaths] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)
    skipped_files: SkippedFiles = dataclasses.field(default_factory=SkippedFiles)
    summary: str = ""

    def raise_or_log(self) -> None:
        """Raise one EusrError that lists all `errors`, or log the used and the skipped files."""
        if self.errors:
            lines = [
                "These files cannot be used:",
                *(f"  {error}" for error in dict.fromkeys(self.errors)),
                *self.skipped_files.format_lines(),
                "Repair, rename or remove them. Files pair by name, as a.png does with ax4.png or "
                "a_LR.png. To choose the directories yourself, give `hr` and `lr`.",
            ]
            raise EusrError("\n".join(lines))
        log.info("%s", self.summary)
        for line in self.skipped_files.format_lines():
            log.warning("%s", line)


def find_pairs(
    root: Path,
    label: str,
    scales: Sequence[int],
    *,
    lr: Path | None = None,
    sr: Path | None = None,
    scoring: bool = False,
    excluded: Path | None = None,
) -> PairingResult:
    """Return the HR images under `root`, each with its LR files at `scales` or its file in `sr`.

    Args:
        label: The name of `root` in error messages.
        lr: A directory of LR files, to use instead of any under `root`.
        scoring: Whether the images are for scoring or for training, which selects a set's split.
        excluded: The validation directory, which is skipped if it is under `root`.
    """
    pairing, other_directory = PairingResult(), lr or sr
    skipped_files = pairing.skipped_files

    # Scan.
    entries = _exclude_directory(list_images(root, label, skipped_files), root, other_directory)
    included = set(_exclude_directory(entries, root, excluded))
    entries = skip_entries(
        entries, lambda e: e not in included, "kept for validation", skipped_files
    )

    # Classify.
    hr_files, lr_entries = classify_images(entries, label, scales, skipped_files, scoring=scoring)
    if not hr_files:
        message = f"{label}: there are no HR images in {root}. Give a directory that has some."
        raise EusrError("\n".join([message, *skipped_files.format_lines()]))

    # Match.
    matches = match_names(hr_files, lr_entries)
    lr_files = select_lr_files(
        matches, scales, SkippedFiles() if other_directory else skipped_files
    )
    hr_files = _select_for_scales(hr_files, lr_files, scales, skipped_files)
    if other_directory:
        role = "lr" if lr else "sr"
        matches = _match_directory(hr_files, lr_entries, root, other_directory, role, skipped_files)
        lr_files = select_lr_files(matches, scales, skipped_files) if lr else {}
    else:
        pairing.errors += [f"{e.path}: no HR image has its name" for e in matches.unmatched_files]
    pairing.errors += matches.errors

    # Validate.
    sources = {
        e: PairedPaths(e.name, e.path, in_validation_split=e.split == "valid") for e in hr_files
    }
    pairing.sources = list(sources.values())
    pairing.summary = f"Found {format_count(len(sources), 'HR image')} in {root}."
    if sr:
        _assign_sr_files(pairing, sources, matches, sr)
        return pairing
    # Scoring at a scale other than the default is deliberate, and not a forgotten argument.
    if lr or not scoring or 4 in scales:
        _reject_other_scales(lr_files, scales, "`lr`" if lr else label, scoring=scoring)
    _assign_lr_files(pairing, sources, lr_files, scales, lr)
    pairing.summary += "".join(_describe_lr_origin(pairing.sources, scale) for scale in scales)
    return pairing


def list_images(
    directory: Path, label: str, skipped_files: SkippedFiles, role: str | None = None
) -> list[ParsedPath]:
    """Return the images under `directory`. This package's outputs count only if `role` is "sr"."""
    paths = scan_images(directory, label, skipped_files)
    outputs = set() if role == "sr" else set(filter(has_output_marker, paths))
    skipped_files.add(sorted(outputs), "that eusr wrote")
    if len(outputs) == len(paths):
        raise EusrError(
            f"{label}: eusr wrote every image in {directory}, and its outputs are never taken as "
            "HR or LR images. Give the directory of the originals."
        )
    return [ParsedPath(directory, path, role) for path in paths if path not in outputs]


def _exclude_directory(
    entries: list[ParsedPath], root: Path, directory: Path | None
) -> list[ParsedPath]:
    """Return `entries` without those in `directory`, if that is under their `root`."""
    if directory is None or root.resolve() not in directory.resolve().parents:
        return entries
    prefix = f"{directory.resolve().relative_to(root.resolve()).as_posix()}/"
    return [entry for entry in entries if not entry.name.startswith(prefix)]


def _select_for_scales(
    hr_files: list[ParsedPath],
    lr_files: LrFiles,
    scales: Sequence[int],
    skipped_files: SkippedFiles,
) -> list[ParsedPath]:
    """Return the `hr_files` for `scales`, as RealSR and SelfExSR have a directory for each."""
    directory_scales: dict[Path, set[int]] = collections.defaultdict(set)
    for entry, by_scale in lr_files.items():
        directory_scales[entry.path.parent] |= set(by_scale)
    covered_splits = {e.split for e in lr_files if directory_scales[e.path.parent] & set(scales)}

    def is_for_other_scale(entry: ParsedPath) -> bool:
        available = directory_scales[entry.path.parent]
        return entry.split in covered_splits and bool(available) and available.isdisjoint(scales)

    return skip_entries(hr_files, is_for_other_scale, "for another scale", skipped_files)


def _match_directory(
    hr_files: list[ParsedPath],
    replaced_files: list[ParsedPath],
    root: Path,
    directory: Path,
    role: str,
    skipped_files: SkippedFiles,
) -> NameMatches:
    """Match `hr_files` under `root` to the images of `role` in `directory`.

    They take precedence over `replaced_files`, the LR files under `root`.
    """
    entries = list_images(directory, f"`{role}`", skipped_files, role)
    matches = match_names(hr_files, _exclude_directory(entries, directory, root))
    used = {os.path.realpath(entry.path) for entry in entries}
    unused = (entry.path for entry in replaced_files if os.path.realpath(entry.path) not in used)
    skipped_files.add(unused, f"named as LR, since `{role}` is given")
    unmatched = (entry.path for entry in matches.unmatched_files)
    skipped_files.add(unmatched, "with no HR image of the same name")
    return matches


def _reject_other_scales(
    lr_files: LrFiles, scales: Sequence[int], label: str, *, scoring: bool
) -> None:
    """Raise EusrError if no `lr_files` are for `scales`, unless bicubic can substitute for them."""
    examples = {s: group[0] for by_scale in lr_files.values() for s, group in by_scale.items()}
    if not examples.keys().isdisjoint(scales):
        return
    for scale, entry in examples.items():
        if "bic" not in entry.degradation:
            raise EusrError(
                f"{label}: the LR files, such as {entry.path}, are for x{scale} and not for "
                f"x{max(scales)}. Give `{'scale' if scoring else 'scales'}={scale}`, or give only "
                "the HR images as `hr`, to have LR images made by bicubic."
            )


def _assign_lr_files(
    pairing: PairingResult,
    sources: dict[ParsedPath, PairedPaths],
    lr_files: LrFiles,
    scales: Sequence[int],
    directory: Path | None,
) -> None:
    """Set `lr` in each of `sources`. A gap is an error, as bicubic would mix two degradations."""
    required = set()
    for entry, by_scale in lr_files.items():
        for scale, candidates in by_scale.items():
            if scale not in scales or entry not in sources:
                pairing.skipped_files.add((e.path for e in candidates), "for another scale")
                continue
            required.add((sources[entry].in_validation_split, scale))
            if path := select_match(entry, candidates, "lr", pairing.errors, pairing.skipped_files):
                sources[entry].lr[scale] = path
    for entry, source in sources.items():
        present = lr_files.get(entry, {})
        missing = [
            s for s in scales if (source.in_validation_split, s) in required and s not in present
        ]
        if directory and not present:
            pairing.errors.append(f"{entry.path}: it has no matching file in {directory}")
        elif missing and present and is_for_one_scale(entry.path.parent):
            raise EusrError(
                f"{entry.path} has an LR image for x{min(present)} alone, as this set has other HR "
                "images for each scale. Train on one scale at a time, as with `scales=4`."
            )
        else:
            pairing.errors += [
                f"{entry.path}: it has no x{scale} LR image, and the others do" for scale in missing
            ]


def _describe_lr_origin(sources: list[PairedPaths], scale: int) -> str:
    """Return a sentence on where the LR images of `sources` at `scale` come from."""
    directories = sorted({source.lr[scale].parent for source in sources if scale in source.lr})
    default = "are the HR images" if scale == 1 else "are made by bicubic"
    origin = f"come from {format_list(directories)}" if directories else default
    if directories and (count := sum(scale not in source.lr for source in sources)):
        origin += f", and {count:,} {default}"
    return f" The x{scale} LR images {origin}."


def _assign_sr_files(
    pairing: PairingResult, sources: dict[ParsedPath, PairedPaths], matches: NameMatches, sr: Path
) -> None:
    """Set `sr` in each of `sources` from `matches`, which are in the directory `sr`."""
    for entry, source in sources.items():
        if candidates := [candidate for candidate, _ in matches.by_hr.get(entry, [])]:
            source.sr = select_match(entry, candidates, None, pairing.errors, pairing.skipped_files)
        else:
            pairing.errors.append(f"{entry.path}: it has no matching file in {sr}")
    pairing.summary += f" The SR images come from {sr}."

"""Matches LR or SR files to HR files by name, and selects among several matches."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from eusr_tf.config import get_default_scale
from eusr_tf.data.discovery.path_parser import (
    ParsedPath,
    find_hr_name,
    infer_scale,
    parse_scale_tag,
)
from eusr_tf.data.discovery.scan import SkippedFiles

LrFiles = dict[ParsedPath, dict[int, list[ParsedPath]]]  # For each HR file, by scale.


@dataclasses.dataclass
class NameMatches:
    """For each HR file, the files with its name, and the tag that each adds to that name."""

    by_hr: dict[ParsedPath, list[tuple[ParsedPath, str]]] = dataclasses.field(default_factory=dict)
    unmatched_files: list[ParsedPath] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)


def match_names(hr_files: list[ParsedPath], other_files: list[ParsedPath]) -> NameMatches:
    """Match `other_files` to `hr_files` by the strictest form of name that gives any match."""
    for hr_names, names in zip(_iter_names(hr_files), _iter_names(other_files), strict=True):
        by_name = collections.defaultdict(list)
        for entry, name in zip(hr_files, hr_names, strict=True):
            by_name[name].append(entry)
        matches = NameMatches()
        for entry, name in zip(other_files, names, strict=True):
            hr_name = find_hr_name(name, by_name)
            if hr_name is None:
                matches.unmatched_files.append(entry)
            elif len(candidates := by_name[hr_name]) > 1:
                first, second = candidates[0].path, candidates[1].path
                matches.errors.append(f"{entry.path}: both {first} and {second} have its name")
            else:
                matches.by_hr.setdefault(candidates[0], []).append((entry, name[len(hr_name) :]))
        if len(matches.unmatched_files) < len(other_files):
            break
    return matches


def _iter_names(entries: list[ParsedPath]) -> Iterator[list[str]]:
    """Yield the names of `entries` with all directories, without the common ones, and with none."""
    yield [entry.key for entry in entries]
    levels = zip(*(entry.parent_names for entry in entries), strict=False)
    common_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    yield ["/".join([*entry.parent_names[common_depth:], entry.stem]) for entry in entries]
    yield [entry.stem for entry in entries]


def select_lr_files(
    matches: NameMatches, scales: Sequence[int], skipped_files: SkippedFiles
) -> LrFiles:
    """Return the LR files in `matches` by scale, of one degradation for each HR directory."""
    candidates = [
        (hr, lr, lr.scale or parse_scale_tag(tag))
        for hr, tagged_files in matches.by_hr.items()
        for lr, tag in tagged_files
    ]
    # A directory has one scale, so that a file of another size is reported and not reinterpreted.
    votes: dict[Path, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for hr, lr, named_scale in candidates:
        if not named_scale and (measured_scale := infer_scale(hr, lr, scales)):
            votes[lr.path.parent][measured_scale] += 1

    def select_scale(directory: Path) -> int:
        return max([get_default_scale(scales), *votes[directory]], key=votes[directory].__getitem__)

    scaled = [(hr, lr, scale or select_scale(lr.path.parent)) for hr, lr, scale in candidates]
    ranks = collections.defaultdict(set)
    for hr, lr, scale in scaled:
        ranks[hr.path.parent, scale].add(_rank_degradation(lr))
    lr_files: LrFiles = {}
    for hr, lr, scale in scaled:
        if _rank_degradation(lr) == min(ranks[hr.path.parent, scale]):
            lr_files.setdefault(hr, {}).setdefault(scale, []).append(lr)
        else:
            skipped_files.add([lr.path], "of another degradation, which `lr` can select")
    return lr_files


def _rank_degradation(lr: ParsedPath) -> int:
    """Return 0 for a directory called just LR, 1 for LR_bicubic and 2 for such as LR_unknown."""
    if lr.degradation in ("lr", "lq"):
        return 0
    return 1 if "bic" in lr.degradation else 2


def select_match(
    hr: ParsedPath,
    candidates: list[ParsedPath],
    suffix_role: str | None,
    errors: list[str],
    skipped_files: SkippedFiles,
) -> Path | None:
    """Return the one of `candidates` for `hr`, or add the ambiguity to `errors`.

    A directory may contain a_HR, a_LR and a_SRGAN. Then `suffix_role` selects among them.
    """
    if len(candidates) == 1:
        return candidates[0].path
    others = [e for e in candidates if os.path.realpath(e.path) != os.path.realpath(hr.path)]
    selected = [entry for entry in others if entry.suffix_role == suffix_role]
    if len(selected) != 1:
        names = ", ".join(entry.name for entry in others)
        errors.append(f"{hr.path}: it needs one matching file, and has several: {names}")
        return None
    skipped_files.add((e.path for e in others if e is not selected[0]), "beside the one used")
    return selected[0].path

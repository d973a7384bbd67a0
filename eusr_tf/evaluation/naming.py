"""Names for the sets and methods of one command, and for their files."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from eusr_tf.data.benchmarks import locate_set
from eusr_tf.data.discovery.path_parser import is_for_one_scale, is_plain_hr_directory
from eusr_tf.errors import EusrError

PERCEPTION_SUFFIX = "-perception"  # In a method's name, the value follows it.

_MAX_NAME_BYTES = 200  # With a number and a suffix, this fits the usual limit of 255.


def make_file_names(titles: Iterable[str]) -> list[str]:
    """Return a valid file name for each of `titles`, unique even if letter case is ignored."""
    names, used_names = [], set()
    for title in titles:
        stem = re.sub(r"[^\w.-]|^\.", "_", title).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        names.append(next(name for name in candidates if name.casefold() not in used_names))
        used_names.add(names[-1].casefold())
    return names


def resolve_named_sets(
    hr: Sequence[str | Path], lr: Sequence[str | Path]
) -> dict[str, tuple[Path | None, Path | None]]:
    """Return the HR and LR directory of each set in `hr` and `lr`, by the set's name."""
    if len(hr) > 1 and len(lr) not in (0, len(hr)):
        raise EusrError("`lr`: give one directory for each `hr`, in the same order.")
    hr_directories = [locate_set(name, "`hr`") for name in hr]
    lr_directories = [Path(os.path.expanduser(directory)) for directory in lr]
    roots = [directory.resolve() for directory in hr_directories]
    roots = [root.parent if is_plain_hr_directory(root.name) else root for root in roots]
    # Otherwise RealSR's Canon/Test/4 would be named 4.
    depths = [3 if is_for_one_scale(root) and root.name.isdigit() else 1 for root in roots]
    names = _make_unique_labels(roots, depths) or ["no reference"]
    if lr and len(set(names)) < len(lr):
        lr_labels = _make_unique_labels([directory.resolve() for directory in lr_directories])
        names = [f"{name} ({label})" for name, label in zip(itertools.cycle(names), lr_labels)]
    _reject_duplicates(names, "`hr` and `lr`")
    return {
        name: (hr_directories[i % len(hr)] if hr else None, lr_directories[i] if lr else None)
        for i, name in enumerate(names)
    }


def make_model_labels(locations: Sequence[str | None]) -> list[str]:
    """Return a label for each of `locations`: a built-in name, a path, or None for an object."""
    paths = []
    for number, location in enumerate(locations, 1):
        path = Path(location or ("model" if len(locations) == 1 else f"model_{number}"))
        paths.append(path.parent if path.name == "generator.npz" else path)
    depths = [2 if path.name in ("best.npz", "start.npz") else 1 for path in paths]
    stems = [path if os.path.isdir(path) else path.with_suffix("") for path in paths]
    labels = _make_unique_labels(stems if len(set(stems)) == len(stems) else paths, depths)
    _reject_duplicates(labels, "`model`")
    return labels


def make_sr_labels(directories: Sequence[Path]) -> list[str]:
    """Return a label for each of `directories`."""
    labels = _make_unique_labels([directory.resolve() for directory in directories])
    _reject_duplicates(labels, "`sr`")
    return labels


def resolve_method_names(labels: list[str], names: Sequence[str]) -> list[tuple[str, str]]:
    """Return each method's name and unique label, from its default in `labels` and from `names`."""
    if len(names) not in (0, 1, len(labels)):
        raise EusrError(
            f"`name`: there are {len(names)} names for {len(labels)} methods. Give one for each, "
            "or one for all if they are seeds."
        )
    names = [names[0]] * len(labels) if len(names) == 1 else names or labels
    return list(zip(names, names if len(set(names)) == len(names) else labels, strict=True))


def _make_unique_labels(paths: Sequence[Path], depths: Sequence[int] = ()) -> list[str]:
    """Return the shortest unique suffix of each of `paths`, with at least `depths` components."""
    labels = []
    for path, depth in zip(paths, depths or [1] * len(paths), strict=True):
        while any(p != path and p.parts[-depth:] == path.parts[-depth:] for p in paths):
            depth += 1
        labels.append("/".join(path.parts[-depth:]))
    return labels


def _reject_duplicates(names: Sequence[str], argument: str) -> None:
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise EusrError(f"{argument}: {duplicate} is given twice. Give each once.")

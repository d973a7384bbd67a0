"""Parses a file's path into its role (HR or LR), scale, split and matching name."""

import functools
import re
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.images.reading import read_header

_COMMON_SCALES = (4, 2, 3, 8)  # The likeliest first.

_ROLES = {"hr": "hr", "gt": "hr", "hq": "hr", "lr": "lr", "lq": "lr"}
# HR, DIV2K_train_LR_bicubic, GTmod12, LRbicx4
_ROLE_DIRECTORY = re.compile(r"(?:^|[_\- ])(hr|gt|hq|lr|lq)(?:$|[_\- ]|x\d|mod\d|bic|(?<=lr)\d).*")
_SCALE_DIRECTORY = re.compile(r"(?:(?:^|[_\- ]|l[rq]|bic|bicubic)x|lr)(\d)$")
# a_HR, a_LR, a_LR4, a_LR_x4
_ROLE_SUFFIX = re.compile(r"[_\-. ](?:(hr|gt|hq)|(lr|lq)(?:[_\-]?x?\d)?)$")
_REAL_SR = re.compile(r"(?:^|/)(train|test)/[234]/[^/]+_(?:hr|lr[234])\.\w+$")


class ParsedPath:
    """An image file at `path` under `root`, whose directories have `role` if that is given.

    Attributes:
        name: Its path relative to `root`.
        stem: Its file name in lower case, without the extension and any HR suffix.
        parent_names: Its directories, without the parts in which HR and LR paths differ.
        suffix_role: "hr" or "lr" if its file name specifies that, as in a_LR.png.
        role: `suffix_role`, or else the role that its directories specify.
        scale: The scale that its directories specify.
        degradation: The name of its LR directory from "lr" on, such as "lr_bicubic".
        split: "train", "valid" or "test" in DIV2K's and RealSR's layouts.
    """

    def __init__(self, root: Path, path: Path, role: str | None = None) -> None:
        self.path = path
        self.name = path.relative_to(root).as_posix()
        # macOS stores decomposed accents, and other systems do not.
        *directories, file_name = unicodedata.normalize("NFC", self.name).casefold().split("/")
        stem = file_name.rpartition(".")[0]
        suffix = _ROLE_SUFFIX.search(stem)
        self.suffix_role = _ROLES[suffix[1] or suffix[2]] if suffix else None
        self.stem = stem[: suffix.start()] if suffix and self.suffix_role == "hr" else stem
        self.scale: int | None = None
        self.degradation = ""
        parent_names = []
        for directory in directories:
            role_match = _ROLE_DIRECTORY.search(directory)
            scale_match = _SCALE_DIRECTORY.search(directory)
            if role_match:
                role = role or _ROLES[role_match[1]]
                self.degradation = directory[role_match.start(1) :]
                directory = directory[: role_match.start()]
            if scale_match and role == "lr":
                self.scale = int(scale_match[1])
                directory = directory if role_match else ""
            parent_names.append(directory)
        self.parent_names = tuple(filter(None, parent_names))
        self.role = self.suffix_role or role
        # Only a data set's own layout counts, since any directory may be called "test".
        split = re.match(r"DIV2K_(train|valid)_", self.name) or _REAL_SR.search(
            self.name.casefold()
        )
        self.split = split[1] if split else None

    @property
    def key(self) -> str:
        return "/".join([*self.parent_names, self.stem])

    @functools.cached_property
    def size(self) -> tuple[int, int] | None:
        """Height and width, or None for an unreadable file, which decoding reports."""
        try:
            header = read_header(self.path)
        except EusrError:
            return None
        return header.height, header.width


def get_directory_role(name: str) -> str | None:
    """Return "hr" or "lr" if the directory `name` specifies a role."""
    match = _ROLE_DIRECTORY.search(name.casefold())
    return _ROLES[match[1]] if match else None


def is_plain_hr_directory(name: str) -> bool:
    """Return whether the directory `name` specifies HR and nothing else, unlike "Porsche GT"."""
    return bool(re.fullmatch(r"hr|gt|hq|gtmod\d+", name.casefold()))


def is_for_one_scale(directory: Path) -> bool:
    """Return whether the HR images in `directory` are for one scale, as in RealSR and SelfExSR."""
    return bool(re.fullmatch(r"(image_SRF_)?\d", directory.name))


def find_hr_name(name: str, hr_names: Container[str]) -> str | None:
    """Return the longest of `hr_names` that `name` equals or extends with a tag: a_LR, 0001x4."""
    tags = re.finditer(r"[_\-. ](?=[^/]*$)|x\d(?=[^/]*$)", name)
    ends = [len(name), *reversed([tag.start() for tag in tags])]
    return next((name[:end] for end in ends if name[:end] in hr_names), None)


def parse_scale_tag(tag: str) -> int | None:
    """Return the scale in `tag`, which an LR file's name adds to its HR file's: x4, _x4, _LR4."""
    match = re.search(r"(?:x|l[rq][_\-]?)(\d)$", tag)
    return int(match[1]) if match else None


def list_pairing_scales(scales: Sequence[int]) -> tuple[int, ...]:
    """Return the size ratios at which two files count as a pair: the common ones and `scales`."""
    return (*_COMMON_SCALES, *(scale for scale in scales if scale not in _COMMON_SCALES))


def infer_scale(hr: ParsedPath, lr: ParsedPath, scales: Sequence[int]) -> int | None:
    """Return the scale in `list_pairing_scales(scales)` that maps `hr.size` to `lr.size`."""
    for scale in list_pairing_scales(scales):
        if hr.size and (hr.size[0] // scale, hr.size[1] // scale) == lr.size:
            return scale
    return None

"""An HR image with its LR images, and conversions between their bit depths."""

import dataclasses

import numpy as np

from eusr_tf.storage.files import FilePermissions

UINT16_PER_LEVEL = 257  # 65535 / 255.


@dataclasses.dataclass(frozen=True)
class ImagePair:
    """An `hr` image and its `lr` images by scale. Each is [H, W, 3], and uint8 or uint16."""

    name: str
    hr: np.ndarray
    lr: dict[int, np.ndarray]
    in_validation_split: bool = False  # The data set's own split, such as DIV2K_valid_HR.
    digest: str = ""  # Of the contents of its files. Checkpoints store it.
    lr_file_scales: frozenset[int] = frozenset()  # The scales whose LR image is the user's file.
    permissions: FilePermissions | None = None  # The strictest of its files.

    @property
    def min_side_length(self) -> int:
        return min(self.hr.shape[:2])


def to_float(image: np.ndarray) -> np.ndarray:
    """Return a uint8 or uint16 `image` as float32 of 0 to 255, without rounding."""
    values = image.astype(np.float32)
    return values / UINT16_PER_LEVEL if image.dtype == np.uint16 else values

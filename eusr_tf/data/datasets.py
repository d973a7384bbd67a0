"""`dataset`: the training pipeline, for anyone's own training loop."""

from pathlib import Path
from typing import TYPE_CHECKING

from eusr_tf.data.loading import load_pairs
from eusr_tf.errors import EusrError
from eusr_tf.startup import import_tensorflow

if TYPE_CHECKING:
    import tensorflow as tf


def dataset(
    folder: str | Path, scale: int = 4, patch_size: int = 48, batch_size: int = 16, seed: int = 0
) -> "tf.data.Dataset":  # noqa: UP037 - unquoted, `inspect.signature` would need `tf` imported.
    """Return endless float32 `(lr, hr)` batches of 0 to 255, randomly rotated and flipped.

    `folder` is a directory or "div2k", as for training. `patch_size` is in LR pixels, and an HR
    patch is `scale` times as large. `seed` determines the sequence of patches.
    """
    for name, value in (("scale", scale), ("patch_size", patch_size), ("batch_size", batch_size)):
        if not isinstance(value, int) or value < 1:
            raise EusrError(f"`{name}={value}` is not valid. Use an integer of 1 or more.")
    pairs, _ = load_pairs(folder, (scale,), patch_size, 0, label="`folder`")
    import_tensorflow()
    import tensorflow as tf

    from eusr_tf.data.pipeline import PatchSampler, build_dataset

    @tf.autograph.experimental.do_not_convert
    def cast_batch(*batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(
            tf.cast(tf.ensure_shape(images, [batch_size, size, size, 3]), tf.float32)
            for images, size in zip(batch, (patch_size, patch_size * scale), strict=True)
        )

    return build_dataset(PatchSampler(pairs, patch_size), (scale,), batch_size, seed).map(
        cast_batch
    )

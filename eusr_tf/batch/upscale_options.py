"""The `BatchOptions` of an upscaling batch, for the command and for the page."""

from eusr_tf.batch.planning import BatchOptions
from eusr_tf.images.reading import ImageHeader
from eusr_tf.inference.model_spec import ModelSpec
from eusr_tf.inference.sizes import MaxSize, compute_output_size
from eusr_tf.inference.upscaler import Upscaler


def make_batch_options(
    upscaler: Upscaler,
    output: str | None,
    *,
    overwrite: bool = False,
    format: str | None = None,
    quality: int | None = None,
    keep_location: bool = False,
) -> BatchOptions:
    """Return the options that name and record the outputs of `upscaler`.

    The arguments after `upscaler` are the flags of `eusr upscale`.
    """

    def plan_output(header: ImageHeader) -> tuple[tuple[int, int], str] | None:
        size = compute_output_size(header.height, header.width, upscaler.scale)
        if not isinstance(upscaler.scale, MaxSize):
            return size, f"x{upscaler.scale:g}"
        return None if size == (header.height, header.width) else (size, f"{size[1]}x{size[0]}")

    assert isinstance(upscaler.model, ModelSpec)
    # These keys are stored in output images. None equals a key that an earlier version lacked.
    settings = {
        "model": upscaler.model.digest,
        "denoise": upscaler.denoise,
        "dpi": upscaler.dpi,
        "self_ensemble": upscaler.self_ensemble or None,
        "preserve_tone": None if upscaler.preserve_tone else False,
        "alpha": None if upscaler.alpha == "transparency" else upscaler.alpha,
        "wrap": upscaler.wrap or None,
        "keep_location": keep_location or None,
    }
    return BatchOptions(output, overwrite, settings, plan_output, format, quality)

"""eusr download"""

import dataclasses
from pathlib import Path

from eusr_tf.errors import EusrError
from eusr_tf.settings import define_setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Downloads training_images, the public images that the bundled models are trained on."""

    output: Path | None = define_setting(
        None, "The directory to write the images to. Run the command again to resume."
    )


def run(options: Options, names: list[Path]) -> None:
    """Download the data set in `names` to `options.output`."""
    example = "eusr download training_images --output=training_images"
    if [str(name) for name in names] != ["training_images"]:
        raise EusrError(f"Name the data set, which must be training_images, as in: {example}")
    if options.output is None:
        raise EusrError(f"--output is missing. Name a directory, as in: {example}")
    from eusr_tf.data.training_images import fetch_training_images

    directory = options.output.expanduser()
    fetch_training_images(directory)
    print(f"The images are in {directory}. Train on them with --data={directory}.")

"""The public images that the bundled models are trained on, and their download."""

import contextlib
import csv
import logging
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.formatting import format_count
from eusr_tf.images.reading import read_header
from eusr_tf.parallel import map_in_threads
from eusr_tf.storage import downloads
from eusr_tf.storage.files import check_writable, open_atomically

log = logging.getLogger(__name__)

MANIFEST = Path(__file__).with_name("training_images.csv")

_MAX_FAILURES = 10  # More indicate a network outage, which each further image would wait for.


class TrainingImage(NamedTuple):
    """A file on GitHub, with its git blob id and the (width, height) to downsample it to."""

    url: str
    blob_id: str
    size: tuple[int, int]

    @property
    def file_name(self) -> str:
        # The original names are not unique, and some would be taken for those of LR files.
        return f"{self.blob_id[:12]}.png"


def read_manifest() -> list[TrainingImage]:
    """Return the images that `MANIFEST` lists."""
    with MANIFEST.open(encoding="utf-8", newline="") as file:
        return [
            TrainingImage(
                downloads.get_github_url(row["source"], row["commit"], row["path"]),
                row["blob"],
                (int(row["width"]), int(row["height"])),
            )
            for row in csv.DictReader(file)
        ]


def fetch_training_images(output: Path) -> None:
    """Write each training image that the directory `output` lacks, as an RGB PNG file.

    A failed download does not stop the others. One error lists the failures at the end.
    """
    check_writable(output, "`output`", directory=True)
    images, download_directory = read_manifest(), output / ".downloads"
    missing = [image for image in images if not _is_done(image, output / image.file_name)]
    if missing and downloads.is_offline():
        raise EusrError(f"EUSR_OFFLINE is set. Unset it to download the images to {output}.")
    log.info(
        "Downloading %d of %d images. Their sources and licenses are in %s.",
        len(missing),
        len(images),
        MANIFEST,
    )

    def fetch_image(image: TrainingImage) -> str | None:
        path = download_directory / image.blob_id
        try:
            downloads.fetch_file(path, image.url, f"git:{image.blob_id}", progress=False)
        except EusrError as error:
            return str(error)
        _convert_image(path, image.size, output / image.file_name)
        path.unlink()
        return None

    errors = []
    with contextlib.closing(map_in_threads(fetch_image, missing)) as results:
        for error in tqdm(results, "Downloading", len(missing), leave=False, disable=None):
            errors += [error] if error else []
            if len(errors) == _MAX_FAILURES:
                break
    if errors:
        count = sum(not (output / image.file_name).exists() for image in images)
        summary = (
            f"{output} still lacks {format_count(count, 'image')}. Run this again to continue."
        )
        raise EusrError("\n".join([summary, *errors]))
    with contextlib.suppress(OSError):
        download_directory.rmdir()


def _is_done(image: TrainingImage, path: Path) -> bool:
    """Return whether `path` exists. Raise EusrError if it does not have the size of `image`."""
    if not path.exists():
        return False
    header = read_header(path)
    if (header.width, header.height) != image.size:
        raise EusrError(f"{path} is not the training image of that name. Move it, and try again.")
    return True


def _convert_image(source_path: Path, size: tuple[int, int], output_path: Path) -> None:
    """Write the image at `source_path` as RGB, downsampled to `size` by Lanczos."""
    with Image.open(source_path) as original:
        image = original.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    image.info.clear()
    # Not `write_image`, whose outputs are never used as training images.
    with open_atomically(output_path, replace=False) as file:
        image.save(file, "PNG", compress_level=1)

"""DIV2K through tensorflow-datasets."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from eusr_tf.errors import EusrError
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.downloads import fetch_file, is_offline

log = logging.getLogger(__name__)

_MANUAL_HINT = (
    "Download DIV2K_train_HR.zip and DIV2K_valid_HR.zip from "
    "https://data.vision.ee.ethz.ch/cvl/DIV2K/, and give the unpacked directory as `data`."
)


def prepare_builder() -> Any:
    """Return DIV2K's TFDS builder, after downloading and preparing the data on first use."""
    import tensorflow_datasets as tfds

    builder = tfds.builder("div2k/bicubic_x4")
    if builder.is_prepared():
        return builder
    directory = Path(builder.data_dir_root, "downloads", "manual")
    archives = {
        url: builder.url_infos[url] for url in builder.builder_config.download_urls.values()
    }
    if not all((directory / archive.filename).exists() for archive in archives.values()):
        if is_offline():
            raise EusrError(
                f"DIV2K's four archives are not in {directory}, and EUSR_OFFLINE is set. "
                f"{_MANUAL_HINT}"
            )
        log.warning(
            "Downloading DIV2K: 4.3 GB, and about 23 GB of disk once unpacked and decoded, in %s "
            "and the cache. To use your own images, press Ctrl-C and give a directory as `data`.",
            builder.data_dir_root,
        )
    # The builder would download in its own threads, which cannot resume and which delay Ctrl-C.
    for url, archive in archives.items():
        fetch_file(directory / archive.filename, url, f"sha256:{archive.checksum}")
    import_tensorflow()  # Otherwise TFDS would import it, and allocate all of a GPU's memory.
    config = tfds.download.DownloadConfig(manual_dir=directory, try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Its extraction and checksum errors have no common base.
        raise EusrError(
            f"DIV2K could not be prepared ({error}). Try again, or: {_MANUAL_HINT}"
        ) from error
    return builder


def iter_images(builder: Any, split: str, feature: str) -> Iterator[np.ndarray]:
    """Yield the images of `feature`, "hr" or "lr", in `split` of `builder`.

    The records have no names, so a run identifies them by this order, which is TFDS's default.
    """
    import tensorflow_datasets as tfds

    # TFDS passes an argument that has no effect here, and TensorFlow warns of it.
    warnings.filterwarnings("ignore", "The `deterministic` argument has no effect")
    dataset = builder.as_dataset(
        split=split,
        decoders=tfds.decode.PartialDecoding({feature: True}),
        # The default caching, prefetching and parallel reads would buffer gigabytes.
        read_config=tfds.ReadConfig(
            try_autocache=False,
            skip_prefetch=True,
            num_parallel_calls_for_decode=2,
            num_parallel_calls_for_interleave_files=None,
        ),
    )
    examples = dataset.as_numpy_iterator()
    for example in tqdm(examples, f"Preparing {split}", len(dataset), disable=None):
        yield example[feature]

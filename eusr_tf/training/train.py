"""`eusr_tf.train`: runs every check that needs no TensorFlow, and then the training loop."""

import contextlib
import logging
import os
from pathlib import Path

from eusr_tf.data.degradations import Degradation
from eusr_tf.errors import EusrError
from eusr_tf.plugins import import_plugin_object
from eusr_tf.startup import import_tensorflow
from eusr_tf.storage.downloads import is_offline
from eusr_tf.train_config import TrainConfig
from eusr_tf.training.data_splits import load_data_splits
from eusr_tf.training.distribute import create_strategy, read_cluster_config
from eusr_tf.training.run_directory import TrainingRun, list_plugins

log = logging.getLogger(__name__)

_VGG19_FILE = "vgg19_weights_tf_dim_ordering_tf_kernels_notop.h5"
_VGG19_URL = f"https://storage.googleapis.com/tensorflow/keras-applications/vgg19/{_VGG19_FILE}"


def train(config: TrainConfig) -> Path:
    """Train up to `config.steps`, resuming from any checkpoint. Return the run directory."""
    worker_count, is_chief = read_cluster_config()
    # A cluster comes first, since preparing DIV2K or reading a .keras file starts TensorFlow.
    strategy = create_strategy(worker_count) if worker_count > 1 else None
    run = TrainingRun(config)
    _check_vgg19_weights(run.config)
    for label, name in list_plugins(run.config):  # Before the data, which can take minutes.
        import_tensorflow()
        import_plugin_object(name, label)
    Degradation(run.config.damage).validate(config.patch_size, run.model.scales)
    if config.phase != "gan" and config.discriminator != TrainConfig.discriminator:
        log.warning("`discriminator` is not used without `phase=gan`.")
    with run.lock_directory() if is_chief else contextlib.nullcontext():
        splits = load_data_splits(run)
        counts = len(splits.training), len(splits.validation)
        log.info("Training %s on %d images, and validating on %d.", run.paths.directory, *counts)
        strategy = strategy or create_strategy(worker_count)
        from eusr_tf.training.loop import run_loop

        run_loop(run, splits, strategy, is_chief=is_chief)
    return run.paths.directory


def _check_vgg19_weights(config: TrainConfig) -> None:
    """Raise EusrError if `config` needs VGG-19's weights, and they cannot be read or downloaded."""
    cached_path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "models", _VGG19_FILE).expanduser()
    path = config.vgg_weights or (cached_path if is_offline() else None)
    if config.uses_vgg19 and path and not path.is_file():
        raise EusrError(
            f"`losses` needs VGG-19's weights, and there is no {path}. Download {_VGG19_URL} and "
            "pass it as `vgg_weights`, or use `backbone=vgg16`."
        )

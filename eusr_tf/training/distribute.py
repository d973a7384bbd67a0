"""Selects the devices: one, every local GPU, or the cluster in TF_CONFIG."""

import json
import os
from typing import TYPE_CHECKING

from eusr_tf.errors import EusrError
from eusr_tf.startup import import_tensorflow

if TYPE_CHECKING:
    import tensorflow as tf


def read_cluster_config() -> tuple[int, bool]:
    """Return the number of workers, and whether this process is the chief, which alone writes."""
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not tf_config:
            return 1, True
        jobs, task = tf_config["cluster"], tf_config["task"]
        jobs[task["type"]][task["index"]]  # Raises LookupError if the task is not in the cluster.
        is_chief = task["type"] == ("chief" if "chief" in jobs else "worker") and task["index"] == 0
        return len(jobs.get("chief", [])) + len(jobs.get("worker", [])), is_chief
    except (ValueError, LookupError, TypeError) as error:
        raise EusrError(
            f"TF_CONFIG does not name this process in a cluster ({error!r}). Set it like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error


def create_strategy(worker_count: int) -> tf.distribute.Strategy:
    """Return the strategy. If `worker_count` > 1, call it before any other use of TensorFlow."""
    import_tensorflow()
    import tensorflow as tf

    if worker_count > 1:
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) > 1:
        return tf.distribute.MirroredStrategy(devices)
    return tf.distribute.get_strategy()


def describe_devices(replica_count: int) -> str:
    """Return the devices' names for the log, where a GPU that failed to load is then visible."""
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    names = [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus]
    text = ", ".join(name or "a GPU" for name in names) or "the CPU (TensorFlow found no GPU)"
    return f"{text}, as {replica_count} replicas" if replica_count > 1 else text

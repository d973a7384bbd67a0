"""Saves and restores all of a trainer's state, as the named arrays of a checkpoint."""

import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from eusr_tf.keras_internals import get_ema_variables
from eusr_tf.model_io.keras_model import assign_weights, get_named_variables, get_weight_arrays
from eusr_tf.model_io.model_file import from_format_1
from eusr_tf.storage.archive import read_archive, write_archive
from eusr_tf.storage.run_paths import CHECKPOINT_VERSION
from eusr_tf.training.optimizers import Adam, LossScaleOptimizer, get_inner_optimizer
from eusr_tf.training.step import Trainer

_EMA_PREFIX = "generator_ema/"


def save_checkpoint(path: Path, trainer: Trainer, header: dict[str, Any]) -> None:
    """Write the state of `trainer` to `path`, with `header` and any loss scales."""
    scaling = {
        role: [float(optimizer.dynamic_scale), int(optimizer.step_counter)]
        for role, optimizer in trainer.optimizers.items()
        if isinstance(optimizer, LossScaleOptimizer)
    }
    arrays = get_weight_arrays(_get_state_variables(trainer))
    write_archive(path, "checkpoint", CHECKPOINT_VERSION, header | {"scaling": scaling}, arrays)


def restore_checkpoint(path: Path, trainer: Trainer) -> None:
    """Assign the state in the checkpoint at `path` to `trainer`."""
    header, arrays = read_archive(path, "checkpoint", CHECKPOINT_VERSION)
    if header["version"] == 1:
        arrays = {re.sub(r"/spread(\d)$", r"/covariance\1", k): v for k, v in arrays.items()}
        arrays = from_format_1(arrays)
        scaling = [header["loss_scale"], 0]
        header["scaling"] = dict.fromkeys(trainer.optimizers, scaling) if scaling[0] != 1 else {}
    # A branch may turn the moving average on or off.
    averages = {name: arrays.pop(name) for name in list(arrays) if name.startswith(_EMA_PREFIX)}
    for name in get_averages(trainer):
        if (weight := arrays.get(f"generator/{name}")) is not None:
            arrays[_EMA_PREFIX + name] = averages.get(_EMA_PREFIX + name, weight)
    assign_weights(_get_state_variables(trainer), arrays, str(path))
    for role, optimizer in trainer.optimizers.items():
        optimizer.iterations.assign(header["step"])
        # A branch may have changed the precision.
        if isinstance(optimizer, LossScaleOptimizer) and role in header["scaling"]:
            loss_scale, step_count = header["scaling"][role]
            optimizer.dynamic_scale.assign(np.float32(loss_scale))
            optimizer.step_counter.assign(step_count)


def get_averages(trainer: Trainer) -> dict[str, keras.Variable]:
    """Return the moving average of each trainable generator weight by its name, or {} if none."""
    generator = trainer.networks["generator"]
    optimizer = get_inner_optimizer(trainer.optimizers["generator"])
    if not optimizer.use_ema:
        return {}
    names = {id(weight): name for name, weight in get_named_variables(generator).items()}
    pairs = zip(generator.trainable_weights, get_ema_variables(optimizer), strict=True)
    return {names[id(weight)]: average for weight, average in pairs}


def _get_state_variables(trainer: Trainer) -> dict[str, keras.Variable]:
    """Return the variables of the networks and optimizers, by their names in a checkpoint."""
    state = {_EMA_PREFIX + name: average for name, average in get_averages(trainer).items()}
    for role, network in trainer.networks.items():
        optimizer = get_inner_optimizer(trainer.optimizers[role])
        weights = get_named_variables(network)
        for name, weight in weights.items():
            state[f"{role}/{name}"] = weight
            if weight.trainable and isinstance(optimizer, Adam):
                slots = optimizer.get_slots(weight.value).items()
                state |= {f"{role}_optimizer/{name}/{slot}": value for slot, value in slots}
        # The rest is stored by index: a dropout layer's random state, or a Keras optimizer's slots.
        known_ids = set(map(id, (*state.values(), optimizer.iterations)))
        for prefix, owner in ((f"{role}_state", network), (f"{role}_optimizer_state", optimizer)):
            others = [variable for variable in owner.variables if id(variable) not in known_ids]
            state |= {f"{prefix}/{index}": variable for index, variable in enumerate(others)}
    return state

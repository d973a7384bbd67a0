"""The fields of `TrainConfig`, which are the flags of `eusr train`, with defaults and ranges."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from eusr_tf.config import ModelConfig
from eusr_tf.settings import define_setting
from eusr_tf.train_specs import DISCRIMINATORS, LOSSES, OPTIMIZERS

MODEL_FIELDS = {field.name: field for field in dataclasses.fields(ModelConfig)}
# Stored runs may still name these.
REMOVED_SETTINGS = {
    "max_niqe": "max_niqe was removed. To continue a run that used it, delete that line of its "
    "config.flags, keep only the images to train on in `data`, and pass the run as `branch_from` "
    "with another `run_dir`."
}

_MAX_INT32 = 2**31 - 1


def _define_override(name: str) -> Any:
    """Return a field like `ModelConfig`'s field `name`, but unset by default."""
    return dataclasses.field(default=None, metadata=MODEL_FIELDS[name].metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainFields:
    """The unvalidated settings of a run. A field's name is its key in checkpoints."""

    phase: Literal["pretrain", "gan"] = define_setting(
        "pretrain",
        "The phase to run: the generator alone, or against a discriminator.",
        heading="The paper's method",
    )
    losses: tuple[str, ...] | None = define_setting(
        None,
        "The generator's losses, as NAME(KEY=VALUE):WEIGHT,... with optional arguments and "
        f"weights. A name is one of {', '.join(LOSSES)}, or your own MODULE.FUNCTION. By "
        "default c, or c,d,dct in the gan phase.",
    )
    adversarial_weight: float = define_setting(1.0, "The weight of the adversarial loss, Eq. 4.", 0)
    # An unset generator setting comes from `init_from`, or else from the generator's paper.
    model: str | None = _define_override("model")
    scales: tuple[int, ...] | None = _define_override("scales")
    filters: int | None = _define_override("filters")
    blocks: int | None = _define_override("blocks")
    upscale_blocks: int | None = _define_override("upscale_blocks")
    head_blocks: int | None = _define_override("head_blocks")
    discriminator: str = define_setting(
        "paper",
        f"The discriminator: one of {', '.join(DISCRIMINATORS)}, or your own MODULE.CLASS, "
        "with any arguments. Several, as in patch:2,features(width=128), divide the adversarial "
        "loss in those proportions.",
    )
    steps: int = define_setting(
        500_000, "The step to stop at. It may grow when a run is resumed.", 1, _MAX_INT32
    )
    batch_size: int = define_setting(2, "The number of patches, over all devices.", 1, 65_536)
    patch_size: int = define_setting(48, "The side length of an LR patch, in pixels.", 4, 4096)
    learning_rate: float = define_setting(1e-5, "The initial learning rate.", 0)
    halve_every: int = define_setting(
        200_000, "The number of steps between decays of the learning rate.", 1, _MAX_INT32
    )
    cut_factor: float = define_setting(0.5, "The learning rate's factor at each decay.", 0, 1)
    beta1: float = define_setting(0.9, "The decay rate of Adam's first moment.", 0, 0.9999)
    beta2: float = define_setting(0.999, "The decay rate of Adam's second moment.", 0, 0.999999)

    data: str | None = define_setting(
        None,
        "The training images: a directory of images or of pairs, or div2k (a 4.3 GB download). By "
        "default those of the run that this one starts from, or div2k.",
        heading="The run",
    )
    hr: Path | None = define_setting(None, "A directory of HR images, instead of --data.")
    lr: Path | None = define_setting(None, "The directory of LR images that match --hr.")
    run_dir: Path | None = define_setting(
        None,
        "The run directory. By default runs/MODEL-pretrain or runs/MODEL-gan-LOSSES, followed by "
        "-seedN if the seed is not 0.",
    )
    init_from: str | None = define_setting(
        None,
        "The generator to start from: a run, a bundled model, or a .npz, .keras, .safetensors or "
        ".pth file. In the gan phase, by default runs/MODEL-pretrain.",
    )
    branch_from: Path | None = define_setting(
        None, "A run to continue under other settings, with its step, networks and optimizers."
    )
    plugin: tuple[str, ...] = define_setting(
        (), "Your own Python module that defines the network of --init_from.", repeats=True
    )
    seed: int = define_setting(0, "The seed of the initial weights and the patches.", 0, _MAX_INT32)
    precision: Literal["float32", "bfloat16", "float16"] = define_setting(
        "float32", "The precision that the networks compute in. Weights and losses stay float32."
    )
    fast_path: bool = define_setting(True, "Use Winograd convolutions on a CPU.")
    report_every: int = define_setting(
        100, "The number of steps between reports in the log and TensorBoard.", 1
    )
    checkpoint_every: int = define_setting(
        1000, "The number of steps between validations and checkpoints.", 1
    )
    snapshot_every: int = define_setting(
        0,
        "The number of steps between copies of the generator, snapshot_STEP.npz. 0 saves none.",
        0,
    )
    validation_data: str | None = define_setting(
        None, "A named set or a directory to validate on. By default some of --data is held out."
    )
    validation_images: int = define_setting(
        10, "The maximum number of images to validate on. With 0, none is held out.", 0
    )
    metrics: tuple[str, ...] = define_setting(
        (), "More metrics for validation, such as lpips_vgg,dists (a 553 MB download)."
    )
    best_by: str | None = define_setting(
        None, "The metric that selects best.npz. In the gan phase, by default pi, or else niqe."
    )
    rmse_cap: float = define_setting(
        1.1, "In the gan phase, best.npz's maximum RMSE, as a multiple of that of start.npz.", 0
    )

    gan_loss: Literal["vanilla", "relativistic", "hinge", "least_squares"] = define_setting(
        "vanilla", "The adversarial objective. vanilla is the paper's.", heading="Other recipes"
    )
    optimizer: str = define_setting(
        "adam",
        f"The optimizer: one of {', '.join(OPTIMIZERS)}, or a Keras optimizer's dotted name, with "
        "any arguments, as in keras.optimizers.SGD(momentum=0.9). With muon, the discriminator "
        "keeps Adam.",
    )
    muon_momentum: float = define_setting(
        0.95, "The momentum of --optimizer=muon. In the gan phase, try 0.6.", 0, 0.9999
    )
    discriminator_learning_rate: float | None = define_setting(
        None, "The discriminator's initial learning rate. By default --learning_rate.", 0
    )
    schedule: Literal["step", "cosine"] = define_setting(
        "step",
        "The learning rate schedule: step decays by --cut_factor, and cosine decays to zero over "
        "--decay_steps, or else over --steps.",
    )
    milestones: tuple[int, ...] = define_setting(
        (), "The steps after which the learning rate decays, instead of --halve_every."
    )
    warmup_steps: int = define_setting(0, "The number of steps of linear warmup from zero.", 0)
    decay_steps: tuple[int, ...] = define_setting(
        (), "Two steps, FROM,TO, between which the learning rate decays to zero."
    )
    ema_decay: float = define_setting(
        0.0,
        "The decay of an exponential moving average of the generator's weights, such as 0.999. "
        "Validation and the saved generators then use the average.",
        0,
        0.999999,
    )
    clip_norm: float | None = define_setting(
        None, "The maximum global norm of each network's gradient.", 0
    )
    accumulation_steps: int = define_setting(
        1, "The number of batches of --batch_size whose gradients are averaged in a step.", 1, 1024
    )
    blend: float = define_setting(
        1.0,
        "Save an interpolation of weights: this fraction of the trained ones, and the rest from "
        "start.npz. Values below 1 weaken a GAN's texture.",
        0,
        1,
    )
    backbone: Literal["resnet18", "vgg16"] | None = define_setting(
        None,
        "The pretrained network of a loss or discriminator. By default resnet18 for 'features', "
        "and VGG-19 for vgg22 and vgg54.",
    )
    vgg_weights: Path | None = define_setting(
        None,
        "A file of VGG weights, instead of a download: Keras's .h5 file if a loss uses VGG-19, "
        "and otherwise VGG-16's safetensors.",
    )
    skip: bool | None = _define_override("skip")
    pixel_scale: float | None = _define_override("pixel_scale")
    mirror: int | None = _define_override("mirror")

    # `TrainConfig` fills in these two defaults.
    degrade: float = define_setting(
        None,
        "The fraction of LR patches that get --damage. By default 1 if that is given, or else 0.",
        0,
        1,
        heading="Augmentation",
    )
    damage: str = define_setting(
        None,
        "The degradation: mild (the default), wide, realistic, or your own function of "
        "(hr, scale, rng), as MODULE.FUNCTION(KEY=VALUE).",
    )
    min_detail: float = define_setting(
        0.0,
        "Skip 85% of the patches whose neighboring pixels differ by less than this on average.",
        0,
        255,
    )
    zoom: float | None = define_setting(
        None, "Downsample half of the patches by a random factor up to this one.", 1, 8
    )
    flat_share: float = define_setting(0.0, "The fraction of patches of one flat color.", 0, 1)
    drawings: int = define_setting(
        0, "The number of synthetic images of text and shapes to add to the data.", 0, 2000
    )
    sharpen: float = define_setting(0.0, "The strength of an unsharp mask on the HR patches.", 0, 2)

"""Builds a `Trainer`'s networks, losses and optimizers from the names in a `TrainConfig`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from eusr_tf import losses, models
from eusr_tf.config import ModelConfig
from eusr_tf.errors import EusrError
from eusr_tf.keras_internals import list_sublayers
from eusr_tf.losses.features import (
    Features,
    SharedFeatures,
    make_vgg16_features,
    make_vgg19_features,
    perceptual_loss,
)
from eusr_tf.losses.paper import Logits
from eusr_tf.model_io.keras_model import build_generator, build_plugin_network
from eusr_tf.models.backbones import VGG16, ResNet18
from eusr_tf.models.fusion import compile_with_xla
from eusr_tf.plugins import (
    bind_plugin_function,
    import_plugin_object,
    instantiate_plugin,
    is_plugin_name,
)
from eusr_tf.specs import Spec, parse_spec
from eusr_tf.storage.pretrained import load_backbone_weights
from eusr_tf.train_config import TrainConfig
from eusr_tf.train_specs import get_name
from eusr_tf.training.muon import Muon
from eusr_tf.training.optimizers import Adam, LossScaleOptimizer
from eusr_tf.training.schedules import LearningRateSchedule
from eusr_tf.training.soap import SOAP
from eusr_tf.training.step import Trainer
from eusr_tf.winograd import accelerate

type GetFeatures = Callable[[], Features]  # Builds the backbone on its first call.

_OPTIMIZERS: dict[str, Callable[..., keras.Optimizer]] = {
    "adam": Adam,
    "adamw": functools.partial(Adam, weight_decay=0.01),
    "muon": Muon,
    "soap": SOAP,
}


def build_trainer(config: TrainConfig, model: ModelConfig) -> Trainer:
    """Return a `Trainer` of `model` with fresh weights. Call it in the scope of any strategy."""
    keras.utils.set_random_seed(config.seed)
    optimizer = _build_optimizer(config, "generator")

    @functools.cache
    def get_features() -> Features:
        if config.backbone == "vgg16":
            backbone = VGG16(load_backbone_weights("vgg16", config.vgg_weights))
        else:
            backbone = ResNet18(load_backbone_weights("resnet18"))
        extractor = accelerate(backbone) if config.fast_path else backbone
        return SharedFeatures(extractor, config.seed, lambda: optimizer.iterations.value)

    with _set_precision(config.precision):
        generator, discriminator = build_generator(model), None
        if config.phase == "gan":
            discriminator = _build_ensemble(config, model.scales[0], get_features)
        weighted_losses, names = {}, list(map(get_name, config.loss_weights))
        for text, weight in config.loss_weights.items():
            spec = parse_spec(text, "`losses`")
            label = spec.name if names.count(spec.name) == 1 else text
            weighted_losses[label] = _build_loss(spec, config, get_features), weight
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        for network in filter(None, (generator, discriminator)):
            for layer in list_sublayers(network):
                if isinstance(layer, keras.layers.BatchNormalization):
                    layer.synchronized = True
    return Trainer(
        generator,
        weighted_losses,
        discriminator,
        adversarial_weight=config.adversarial_weight,
        gan_loss=losses.GAN_LOSSES[config.gan_loss],
        optimizer=optimizer,
        discriminator_optimizer=_build_optimizer(config, "discriminator"),
        fast_path=config.fast_path,
    )


@contextlib.contextmanager
def _set_precision(precision: str) -> Iterator[None]:
    """Set Keras's global dtype policy in the block, so that it also reaches a plugin's layers."""
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def _build_optimizer(config: TrainConfig, role: str) -> keras.Optimizer:
    """Return the optimizer of the network `role`. Keras does the clipping and the averaging."""
    spec = config.optimizer_spec
    options: dict[str, Any] = {"learning_rate": LearningRateSchedule(config, role)}
    if config.clip_norm:
        options["global_clipnorm"] = config.clip_norm
    if config.ema_decay and role == "generator":
        options |= {"use_ema": True, "ema_momentum": config.ema_decay}
    if spec.name == "muon" and role == "generator":
        options["momentum"] = config.muon_momentum
    elif spec.name == "muon":
        spec = Spec("adam", {})
    if is_plugin_name(spec.name):
        optimizer = _build_plugin_optimizer(spec, options)
    else:
        options |= {"beta_1": config.beta1, "beta_2": config.beta2}
        optimizer = _OPTIMIZERS[spec.name](**options, **spec.arguments)
    return LossScaleOptimizer(optimizer) if config.precision == "float16" else optimizer


def _build_plugin_optimizer(spec: Spec, options: dict[str, Any]) -> keras.Optimizer:
    try:
        optimizer = instantiate_plugin(spec, "`optimizer`", **options)
    except ValueError as error:  # This is how Keras rejects an argument.
        raise EusrError(f"`optimizer`: {spec} is invalid. {error}") from error
    if not isinstance(optimizer, keras.Optimizer):
        raise EusrError(f"`optimizer`: {spec} must give a keras.Optimizer.")
    return optimizer


def _build_loss(spec: Spec, config: TrainConfig, get_features: GetFeatures) -> losses.Loss:
    name, arguments = spec
    if is_plugin_name(name):
        if isinstance(import_plugin_object(name, "`losses`"), type):
            loss = instantiate_plugin(spec, "`losses`")
        else:
            loss = bind_plugin_function(spec, "`losses`", "hr", "sr")
        # Like Keras's own losses, it may return a value for each image or pixel.
        return lambda hr, sr: tf.reduce_mean(tf.cast(loss(hr, sr), tf.float32))
    if name in losses.PIXEL_LOSSES:
        return compile_with_xla(lambda hr, sr: losses.PIXEL_LOSSES[name](hr, sr, **arguments))
    if name == "perceptual":
        layers = dict(sorted(arguments.get("layers", {"5_3": 1}).items()))
        weights = load_backbone_weights("vgg16", config.vgg16_weights)
        vgg16 = VGG16(weights, list(layers), before_relu=True)
        extractor = accelerate(vgg16) if config.fast_path else vgg16
        return perceptual_loss(extractor, layers, arguments.get("distance", "l1"))
    if name == "features":
        return losses.feature_loss(get_features())
    if config.backbone == "vgg16":
        weights = load_backbone_weights("vgg16", config.vgg_weights)
        return losses.feature_loss(make_vgg16_features(name, weights))
    try:
        vgg19 = keras.applications.VGG19(False, str(config.vgg_weights or "imagenet"))
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise EusrError(
            f"VGG-19's weights could not be loaded ({error}). Pass Keras's "
            "vgg19_weights_tf_dim_ordering_tf_kernels_notop.h5 as `vgg_weights`."
        ) from error
    return losses.feature_loss(make_vgg19_features(name, vgg19))


def _build_ensemble(config: TrainConfig, scale: int, get_features: GetFeatures) -> keras.Model:
    """Return the discriminators of `config` as one model."""
    weights, size = config.discriminator_weights, config.patch_size * scale
    members = [_build_discriminator(text, size, get_features) for text in weights]
    if len(members) == 1 and not isinstance(members[0], models.FeatureDiscriminator):
        return members[0]
    return DiscriminatorEnsemble(members, list(weights.values()), get_features)


def _build_discriminator(spec_text: str, size: int, get_features: GetFeatures) -> keras.Model:
    """Return the discriminator `spec_text`, built for HR patches of `size` by `size` pixels."""
    name, arguments = parse_spec(spec_text, "`discriminator`")
    patch = tf.zeros([1, size, size, 3])
    match name:
        case "paper":
            return models.Discriminator(size, **arguments)
        case "srgan":
            return models.Discriminator(size, **{"widths": (64, 128, 256, 512)} | arguments)
        case "patch":
            return models.PatchDiscriminator(**arguments)
        case "unet":
            return models.UNetDiscriminator(**arguments)
        case "features":
            channels = tuple(feature_map.shape[3] for feature_map in get_features()(patch))
            return models.FeatureDiscriminator(channels, **arguments)
    network = build_plugin_network(name, "`discriminator`", **arguments)
    network(patch)
    return network


class DiscriminatorEnsemble(keras.Model):
    """Several discriminators, `members`, that divide the adversarial loss by `weights`."""

    def __init__(
        self, members: list[keras.Model], weights: list[float], get_features: GetFeatures
    ) -> None:
        super().__init__(autocast=False)
        self.members, self.get_features = members, get_features
        self.fractions = [weight / sum(weights) for weight in weights]
        self.built = True

    def call(self, image: tf.Tensor, training: bool = False) -> Logits:
        heads = []
        for member, fraction in zip(self.members, self.fractions, strict=True):
            takes_features = isinstance(member, models.FeatureDiscriminator)
            inputs = self.get_features()(image) if takes_features else image
            outputs = tf.nest.flatten(member(inputs, training=training))
            heads += [(fraction / len(outputs), logits) for logits in outputs]
        return heads

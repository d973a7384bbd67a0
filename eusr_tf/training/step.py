"""Sect. 3.2's training step. Pretraining is the case with no discriminator."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from eusr_tf.losses.adversarial import GanLoss, vanilla_gan_loss
from eusr_tf.losses.paper import Loss, average_logits
from eusr_tf.models.base import get_scale_argument
from eusr_tf.winograd import accelerate

Terms = dict[str, tf.Tensor]
Gradients = dict[str, list[tf.Tensor | None]]


class Trainer:
    """Trains `generator` on `losses`: by name, a function of `(hr, sr)` and its weight.

    `gan_loss` is one of `eusr_tf.losses.GAN_LOSSES`, or a function like them.
    Each optimizer is by default the paper's Adam, at its initial learning rate.
    """

    def __init__(
        self,
        generator: keras.Model,
        losses: Mapping[str, tuple[Loss, float]],
        discriminator: keras.Model | None = None,
        *,
        adversarial_weight: float = 1.0,
        gan_loss: GanLoss = vanilla_gan_loss,
        optimizer: keras.Optimizer | None = None,
        discriminator_optimizer: keras.Optimizer | None = None,
        fast_path: bool = True,
    ) -> None:
        self.losses = {name: loss for name, (loss, _) in losses.items()}
        self.weights = {name: weight for name, (_, weight) in losses.items()}
        self.networks, self.gan_loss = {"generator": generator}, gan_loss
        if discriminator is not None:
            self.networks["discriminator"] = discriminator
            self.weights["adversarial"] = adversarial_weight
        optimizers = {"generator": optimizer, "discriminator": discriminator_optimizer}
        self.optimizers = {}
        for role, network in self.networks.items():
            if not network.trainable_weights:
                raise ValueError(f"The {role} has no weights yet. Call it on a batch first.")
            self.optimizers[role] = optimizers[role] or keras.optimizers.Adam(1e-5, epsilon=1e-8)
            if not self.optimizers[role].built:
                self.optimizers[role].build(network.trainable_weights)
        self.run = {role: accelerate(n) if fast_path else n for role, n in self.networks.items()}

    def step(self, lr: tf.Tensor, hr: tf.Tensor) -> Terms:
        """Update each network from the NHWC batches `lr` and `hr`, of 0 to 255. Return the logs."""
        terms, gradients = self.compute_gradients(lr, hr)
        return terms | self.apply_gradients(gradients)

    def compute_gradients(self, lr: tf.Tensor, hr: tf.Tensor) -> tuple[Terms, Gradients]:
        """Return the terms to log, and each network's gradients."""
        # Keras adds up the replicas' gradients, and scales them if the precision is float16.
        replica_count = tf.distribute.get_strategy().num_replicas_in_sync
        with tf.GradientTape(persistent=True) as tape:
            terms = self.compute_losses(tf.cast(lr, tf.float32), tf.cast(hr, tf.float32))
            objectives = {
                role: optimizer.scale_loss(terms[f"loss/{role}"] / replica_count)
                for role, optimizer in self.optimizers.items()
            }
        return terms, {
            role: tape.gradient(objectives[role], network.trainable_weights)
            for role, network in self.networks.items()
        }

    def apply_gradients(self, gradients: Gradients) -> Terms:
        """Update each network from its `gradients`, and return their norms before clipping."""
        norms, replica_count = {}, tf.distribute.get_strategy().num_replicas_in_sync
        for role, optimizer in self.optimizers.items():
            unit = optimizer.scale_loss(tf.constant(1 / replica_count))
            norms[f"gradient_norm/{role}"] = tf.linalg.global_norm(gradients[role]) / unit
            pairs = zip(gradients[role], self.networks[role].trainable_weights, strict=True)
            # The other scales' branches have no gradient, and must not move by their momentum.
            optimizer.apply_gradients([(g, w) for g, w in pairs if g is not None])
        return norms

    def compute_losses(self, lr: tf.Tensor, hr: tf.Tensor) -> Terms:
        """Return each loss, and the totals to minimize, loss/generator and loss/discriminator."""
        scale = get_scale_argument(self.networks["generator"], hr.shape[1] // lr.shape[1])
        sr = tf.cast(self.run["generator"](lr, training=True, **scale), tf.float32)
        terms = {f"loss/{name}": loss(hr, sr) for name, loss in self.losses.items()}
        if "discriminator" in self.networks:
            real = self.run["discriminator"](hr, training=True)
            generated = self.run["discriminator"](sr, training=True)
            terms["loss/adversarial"], terms["loss/discriminator"] = self.gan_loss(real, generated)
            terms["discriminator/real"] = average_logits(tf.sigmoid, real)
            terms["discriminator/generated"] = average_logits(tf.sigmoid, generated)
        weighted = {
            f"weighted/{name}": w * terms[f"loss/{name}"] for name, w in self.weights.items()
        }
        terms["loss/generator"] = sum(weighted.values())
        for role, network in self.networks.items():
            terms[f"loss/{role}"] += sum(network.losses)  # Any regularizers of its layers.
        return terms | weighted

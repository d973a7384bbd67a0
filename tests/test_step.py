"""One GAN step of `eusr train`, against the same step written out by hand."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import make_random_model, make_texture, read_arrays, save_image

from eusr_tf import TrainConfig
from eusr_tf.images.resize import downsample_bicubic
from eusr_tf.models import load_generator
from eusr_tf.training.builder import build_trainer

RATE, BETAS = 1e-3, (0.8, 0.95)


def compute_logits(weights, image):
    """Return Sect. 2.1's logits, from a checkpoint's arrays."""
    x = image / 127.5 - 1
    for i in range(10):
        x = (
            tf.nn.conv2d(x, weights[f"conv{i}/kernel"], 1 + i % 2, "SAME")
            + weights[f"conv{i}/bias"]
        )
        if i:
            mean, variance = tf.nn.moments(x, [0, 1, 2])
            x = (x - mean) / tf.sqrt(variance + 1e-3) * weights[f"norm{i}/gamma"] + weights[
                f"norm{i}/beta"
            ]
        x = tf.nn.leaky_relu(x, 0.2)
    x = tf.reshape(x, [len(x), -1]) @ weights["hidden/kernel"] + weights["hidden/bias"]
    return tf.nn.leaky_relu(x, 0.2) @ weights["logit/kernel"] + weights["logit/bias"]


def test_a_gan_step_is_the_papers(eusr):
    # Every rotation and flip leaves this image as it is, so the batch is known.
    corner = np.maximum(make_texture(32, 32), make_texture(32, 32).swapaxes(0, 1))
    image = np.pad(corner, [(0, 32), (0, 32), (0, 0)], "symmetric")
    save_image("data/HR/a.png", image)
    small = downsample_bicubic(image, 4)
    small = np.maximum(small, small.swapaxes(0, 1))
    save_image("data/LR/a.png", small)
    make_random_model(skip=True).write(Path("start.npz"))
    command = (
        "train --phase=gan --data=data --init_from=start.npz --run_dir=r --patch_size=16 "
        f"--losses=c:0.7,d:0.4,dct:0.03 --adversarial_weight=3 --learning_rate={RATE} "
        f"--beta1={BETAS[0]} --beta2={BETAS[1]}"
    )
    eusr(f"{command} --steps=1")
    before, generator = read_arrays("r/checkpoint.npz"), load_generator("r")
    eusr(f"{command} --steps=2")
    after = read_arrays("r/checkpoint.npz")

    networks = {
        "generator": {"/".join(w.path.split("/")[-2:]): w for w in generator.weights},
        "discriminator": {
            name.removeprefix("discriminator/"): keras.Variable(value)
            for name, value in before.items()
            if name.startswith("discriminator/") and "moving" not in name
        },
    }
    lr, hr = (tf.constant([x, x], tf.float32) for x in (small, image))
    with tf.GradientTape(persistent=True) as tape:
        sr = generator(lr, scale=4)
        real, generated = (compute_logits(networks["discriminator"], x) for x in (hr, sr))
        error = sr - hr
        vertical, horizontal = tf.image.image_gradients(error)
        totals = {
            "generator": 0.7 * tf.reduce_mean(tf.abs(error))
            + 0.4 * tf.reduce_mean(tf.abs(vertical) + tf.abs(horizontal))
            + 0.03 * tf.reduce_mean(error**2)  # Eq. 3, by Parseval's theorem.
            - 3 * tf.reduce_mean(tf.math.log_sigmoid(generated)),
            "discriminator": -tf.reduce_mean(
                tf.math.log_sigmoid(real) + tf.math.log_sigmoid(-generated)
            ),
        }

    for role, weights in networks.items():
        adam = keras.optimizers.Adam(RATE, *BETAS, epsilon=1e-8)
        adam.build(list(weights.values()))
        adam.iterations.assign(1)
        means, squares = adam.variables[2::2], adam.variables[3::2]
        for name, mean, square in zip(weights, means, squares, strict=True):
            mean.assign(before[f"{role}_optimizer/{name}/mean"])
            square.assign(before[f"{role}_optimizer/{name}/square"])
        adam.apply(tape.gradient(totals[role], list(weights.values())))
        for (name, weight), mean in zip(weights.items(), means, strict=True):
            if not name.endswith("kernel"):  # A bias before a normalization has only noise.
                continue
            slot, key = f"{role}_optimizer/{name}/mean", f"{role}/{name}"
            gradient = after[slot] - BETAS[0] * before[slot]
            assert get_relative_error(gradient, mean.numpy() - BETAS[0] * before[slot]) < 0.01, slot
            assert (
                get_relative_error(after[key] - before[key], weight.numpy() - before[key]) < 0.02
            ), key


def get_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_gan_losses(name, real, generated):
    """Return the generator's and the discriminator's losses, as their papers write them."""
    mean, log = tf.reduce_mean, tf.math.log
    if name == "hinge":
        return -mean(generated), -mean(tf.minimum(0, real - 1)) - mean(
            tf.minimum(0, -1 - generated)
        )
    if name == "least_squares":
        return mean((generated - 1) ** 2), mean((real - 1) ** 2) + mean(generated**2)
    if name == "vanilla":
        real, generated = tf.sigmoid(real), tf.sigmoid(generated)
        return -mean(log(generated)), -mean(log(real)) - mean(log(1 - generated))
    real, generated = tf.sigmoid(real - mean(generated)), tf.sigmoid(generated - mean(real))
    return -mean(log(1 - real) + log(generated)) / 2, -mean(log(real) + log(1 - generated)) / 2


@pytest.mark.parametrize("name", ["vanilla", "relativistic", "hinge", "least_squares"])
def test_each_gan_loss_gives_the_hand_written_step(name):
    config = TrainConfig(
        phase="gan",
        model="compact(filters=4, blocks=1)",
        discriminator="patch(widths=(4,))",
        gan_loss=name,
        losses="c:0.01",
        adversarial_weight=3,
        optimizer="keras.optimizers.SGD",
        learning_rate=0.5,
        discriminator_learning_rate=0.25,
        fast_path=False,
    )
    trainer = build_trainer(config, config.get_model_config())
    generator, discriminator = trainer.networks.values()
    discriminator.logit.kernel.assign(3 * discriminator.logit.kernel)  # Some pass the hinge.
    hr = tf.constant([make_texture(16, 16, seed) for seed in (0, 1)], tf.float32)
    lr = hr[:, ::4, ::4]
    with tf.GradientTape(persistent=True) as tape:
        sr = generator(lr, training=True)
        adversarial, expected_loss = compute_gan_losses(name, discriminator(hr), discriminator(sr))
        total = 0.01 * tf.reduce_mean(tf.abs(sr - hr)) + 3 * adversarial
    expected_steps = []
    for network, loss, rate in ((generator, total, 0.5), (discriminator, expected_loss, 0.25)):
        gradients = tape.gradient(loss, network.weights)
        expected_steps.append((network, flatten(network.weights), -rate * flatten(gradients)))

    terms = trainer.step(lr, hr)
    assert float(terms["loss/generator"]) == pytest.approx(float(total), rel=1e-4)
    assert float(terms["loss/discriminator"]) == pytest.approx(float(expected_loss), rel=1e-4)
    for network, initial, expected in expected_steps:
        assert get_relative_error(flatten(network.weights) - initial, expected) < 1e-3


def flatten(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors])

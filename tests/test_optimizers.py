import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from eusr_tf import TrainConfig, keras_internals
from eusr_tf.training.muon import Muon
from eusr_tf.training.optimizers import Adam, LossScaleOptimizer
from eusr_tf.training.schedules import LearningRateSchedule
from eusr_tf.training.soap import SOAP


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 1, 199_999: 1, 200_000: 0.5, 400_000: 0.25}),
        ({"halve_every": 10, "cut_factor": 0.1}, {9: 1, 10: 0.1}),
        (
            {"warmup_steps": 4, "decay_steps": (10, 20), "steps": 20},
            {0: 0.25, 3: 1, 10: 1, 15: 0.5, 19: 0.1},
        ),
        ({"milestones": (3, 10)}, {2: 1, 3: 0.5, 9: 0.5, 10: 0.25, 99: 0.25}),
        ({"schedule": "cosine", "steps": 6}, {0: 1, 2: 0.75, 3: 0.5, 4: 0.25}),
        ({"schedule": "cosine", "steps": 9, "decay_steps": (4, 10)}, {0: 1, 4: 1, 6: 0.75}),
    ],
)
def test_schedules(options, expected):
    schedule = LearningRateSchedule(TrainConfig(**options))
    rates = {step: float(schedule(step)) / 1e-5 for step in expected}
    assert rates == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("weight_decay", [None, 0.5])
def test_adam_agrees_with_keras(weight_decay):
    actual, expected = keras.Variable(tf.ones(5)), keras.Variable(np.ones(5, np.float32))
    adam = Adam(0.01, weight_decay=weight_decay)
    reference = keras.optimizers.Adam(0.01, epsilon=1e-8, weight_decay=weight_decay)
    for gradient in np.random.default_rng(0).normal(0, 1e-6, (6, 5)).astype(np.float32):
        adam.apply([tf.constant(gradient)], [actual])
        reference.apply([tf.constant(gradient)], [expected])
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-6)


@pytest.mark.parametrize("optimizer_class", [Muon, SOAP])
def test_a_renamed_keras_hook_is_an_error_and_not_adam(optimizer_class, monkeypatch):
    monkeypatch.delattr(keras_internals.BulkUpdateMixin, "_backend_update_step")
    with pytest.raises(RuntimeError, match="no longer calls _backend_update_step"):
        optimizer_class(0.1).apply([tf.ones([1, 1, 4, 4])], [keras.Variable(tf.ones([1, 1, 4, 4]))])


def test_a_missing_private_attribute_names_the_versions():
    with pytest.raises(RuntimeError, match=f"_flatten_layers, which Keras {keras.__version__}"):
        keras_internals.list_sublayers(object())


def test_muon_steps_along_the_gradients_singular_vectors():
    kernel, bias = keras.Variable(tf.zeros([3, 3, 8, 8])), keras.Variable(tf.zeros(8))
    gradient = np.random.default_rng(0).normal(size=(72, 8)) * np.geomspace(1, 30, 8)
    gradients = [tf.constant(gradient.reshape(3, 3, 8, 8), tf.float32), tf.ones(8)]
    Muon(1.0).apply(gradients, [kernel, bias])
    u, _, vt = np.linalg.svd(gradient, full_matrices=False)
    step = u.T @ -kernel.numpy().reshape(72, 8) @ vt.T / (0.2 * 72**0.5)
    np.testing.assert_allclose(step, np.eye(8), atol=0.35)
    np.testing.assert_allclose(bias.numpy(), -0.2, rtol=1e-4)


@pytest.mark.parametrize(("momentum", "keeps_direction"), [(0.95, True), (0.3, False)])
def test_muons_momentum_decides_whether_a_small_reversal_turns_it(momentum, keeps_direction):
    # Nesterov's direction at the second step is m² - (1 + m) / 4 times the first gradient.
    kernel, gradient = keras.Variable(tf.zeros([1, 1, 4, 4])), tf.eye(4, batch_shape=[1, 1])
    muon = Muon(0.01, momentum=momentum)
    muon.apply([gradient], [kernel])
    first = kernel.numpy()[0, 0, 0, 0]
    muon.apply([-gradient / 4], [kernel])
    assert (kernel.numpy()[0, 0, 0, 0] < first < 0) == keeps_direction


def test_soap_is_adam_in_the_kronecker_product_of_three_eigenbases():
    shape, sizes, beta1, beta2, rate = (2, 2, 3, 5), (4, 3, 5), 0.8, 0.9, 0.01
    rng = np.random.default_rng(0)
    kernels = [keras.Variable(tf.zeros(shape)) for _ in range(2)]
    soap = SOAP(rate, beta1, beta2)
    expected, mean, square, covariances = np.zeros(60), 0, 0, [0, 0, 0]
    for step in range(1, 22):
        g, other = rng.normal(size=(2, *sizes)) * np.geomspace(1, 30, 5)
        soap.apply([tf.constant(x.reshape(shape), tf.float32) for x in (other, g)], kernels)
        products = [np.einsum(f"abc,{to}", g, g) for to in ("xbc->ax", "axc->bx", "abx->cx")]
        covariances = [beta2 * old + new for old, new in zip(covariances, products, strict=True)]
        if step in (1, 2, 3, 19):
            basis = functools.reduce(np.kron, [np.linalg.eigh(s)[1] for s in covariances])
        mean = beta1 * mean + (1 - beta1) * g.ravel()
        square = beta2 * square + (1 - beta2) * (g.ravel() @ basis) ** 2
        adam = mean @ basis / (1 - beta1**step) / np.sqrt(square / (1 - beta2**step))
        expected = expected * (1 - 0.05 * rate) - rate * basis @ adam
    np.testing.assert_allclose(kernels[1].numpy().ravel(), expected, atol=1e-4)


def test_soap_leaves_a_kernel_without_a_gradient_finite_under_xla():
    kernel = keras.Variable(tf.ones([3, 3, 4, 4]))
    soap = SOAP(0.1)
    soap.build([kernel])
    tf.function(lambda: soap.apply([tf.zeros(kernel.shape)]), jit_compile=True, autograph=False)()
    np.testing.assert_allclose(kernel.numpy(), 1 - 0.1 * 0.05)


def test_an_overflow_in_float16_updates_no_weight_but_counts_as_a_step():
    weight, optimizer = keras.Variable(tf.ones(2)), LossScaleOptimizer(Adam(0.1))
    optimizer.build([weight])
    optimizer.apply([tf.constant([1, np.inf])])
    assert weight.numpy().tolist() == [1, 1]
    assert (int(optimizer.iterations), float(optimizer.dynamic_scale)) == (1, 2**14)

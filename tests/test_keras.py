"""Every network supports the standard Keras API."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import get_max_abs_error, make_texture

from eusr_tf import models
from eusr_tf.keras_internals import list_sublayers

ARGUMENTS = {
    "EUSR": {"filters": 4, "blocks": 2, "upscale_blocks": 1, "head_blocks": 1, "scales": (2, 4)},
    "Compact": {"filters": 4, "blocks": 1, "scales": (3,)},
    "SRResNet": {"filters": 4, "blocks": 1},
    "DBPN": {"filters": 4, "blocks": 3},
    "LapSRN": {"filters": 4, "blocks": 1, "scales": (2,)},
    "SRVGG": {"filters": 4, "blocks": 1},
    "RRDBNet": {"filters": 4, "blocks": 1, "scales": (2,), "growth": 2, "unshuffle": 2},
    "UNetDiscriminator": {"filters": 2},
    "Discriminator": {"side": 16, "widths": (4, 8)},
    "PatchDiscriminator": {"widths": (4, 4, 8)},
    "FeatureDiscriminator": {"channels": (3, 3, 3), "width": 4},
}
pytestmark = pytest.mark.parametrize("name", models.__all__)


def build_network(name, **options):
    keras.utils.set_random_seed(0)
    x = np.stack([make_texture(16, 16, seed) for seed in range(2)]).astype(np.float32)
    return getattr(models, name)(**ARGUMENTS[name], **options), [x] * 3 if "Feature" in name else x


def test_summary_has_every_shape(name):
    lines = []
    build_network(name)[0].summary(print_fn=lambda text, **_: lines.append(text), line_length=120)
    assert "(None, " in lines[0]
    assert "?" not in lines[0]
    assert "unbuilt" not in lines[0]


def test_fit_then_save_load_and_clone(name):
    model, x = build_network(name)
    target = tf.nest.map_structure(lambda y: y.numpy() + 3, model(x))
    model.compile(
        keras.optimizers.Adam(1e-6),
        tf.nest.map_structure(lambda _: "mse", target),
        jit_compile=False,
    )
    losses = model.fit(x, target, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save("m.keras")
    loaded, clone = (
        keras.saving.load_model("m.keras", compile=False),
        keras.models.clone_model(model),
    )
    clone.set_weights(model.get_weights())
    for other in (loaded, clone):
        assert type(other) is type(model)
        tf.nest.map_structure(np.testing.assert_array_equal, other(x), model(x))


def test_mixed_policy_applies_to_layers_and_output_stays_float32(name):
    float32_model, x = build_network(name)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        by_default = build_network(name)[0]
    finally:
        keras.config.set_dtype_policy("float32")
    for model in (by_default, build_network(name, dtype="mixed_bfloat16")[0]):
        convs = [layer for layer in list_sublayers(model) if isinstance(layer, keras.layers.Conv2D)]
        assert {conv.compute_dtype for conv in convs} == {"bfloat16"}
        for actual, expected in zip(
            *(tf.nest.flatten(m(x)) for m in (model, float32_model)), strict=True
        ):
            assert actual.dtype == tf.float32
            assert 0 < get_max_abs_error(actual, expected) < 0.05 * np.abs(expected).max() + 0.01

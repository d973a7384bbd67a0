"""The flags that several commands have."""

from typing import Any

from eusr_tf.settings import define_setting


def define_plugin_flag() -> Any:
    return define_setting(
        (),
        "A Python module of your own that defines a model's network. A model file cannot import "
        "it without this flag. Repeat the flag for more modules.",
        repeats=True,
    )


def define_fast_path_flag() -> Any:
    return define_setting(
        True, "Use the faster convolution on a CPU. --nofast_path uses TensorFlow's own."
    )


def define_denoise_flag() -> Any:
    return define_setting(
        None,
        "How much noise is removed: from 0, which keeps the input's noise, to 1, the model's own "
        "output; or auto, which keeps the texture above the noise floor. By default auto for "
        "photo, and 1 for other models.",
    )


def define_preserve_tone_flag() -> Any:
    return define_setting(
        True,
        "Keep the local mean of each channel within 3 of the input's, on a scale of 255. "
        "--nopreserve_tone lets the model change brightness and color.",
    )


def define_perception_flag() -> Any:
    return define_setting(
        None,
        "The amount of texture, from 0 to 1. It blends the weights of psnr (0) with those of pcl "
        "(1), or of sharp if that is --model. With a run as --model, 0 is the generator that the "
        "run started from.",
    )

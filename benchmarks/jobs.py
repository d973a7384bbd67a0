"""Each job prepares one engine, and returns the call to time, which may return more figures.

Imports are inside the jobs, so that a process's peak memory is that of its own engine.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import inputs
import numpy as np

type Call = Callable[[], object]

_WARM_UP_SIZE = "32x24"


def write_models(is_tiny: bool) -> Call:
    return lambda: inputs.write_models(is_tiny)


def run_command(arguments: str, size: str, suffix: str = ".jpg", is_first: bool = False) -> Call:
    """Time `python ARGUMENTS`, with {} as the input file. `is_first` empties the caches."""
    command = [sys.executable, *arguments.format(inputs.write_image(size, suffix)).split()]
    command = [str(Path(__file__).with_name(x)) if x.endswith(".py") else x for x in command]

    def call() -> dict[str, float]:
        environment = dict(os.environ)
        if is_first:
            environment["EUSR_CACHE"] = environment["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=".")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed with the wait status {status}.")
        return {"peak_bytes": usage.ru_maxrss * 1024}

    return call


def upscale_file(size: str, suffix: str = ".jpg", **options: Any) -> Call:
    """Time `read_image`, a model loaded with `options`, and `write_image`."""
    import eusr_tf

    upscale, name = eusr_tf.load(**options), inputs.write_image(size, suffix)
    output_name = "output.png" if suffix == ".png" else "output.jpg"
    upscale(inputs.make_image(_WARM_UP_SIZE))
    return lambda: eusr_tf.write_image(output_name, upscale(eusr_tf.read_image(name)))


def upscale_array(model: str, size: str) -> Call:
    """Time the network alone, from uint8 to uint8, like the peers."""
    import eusr_tf

    upscale, lr = eusr_tf.load(model, denoise=1, preserve_tone=False), inputs.make_image(size)
    upscale(inputs.make_image(_WARM_UP_SIZE))

    def call() -> dict[str, float]:
        upscale(lr)
        return {"flops": upscale.network.flops * lr.shape[0] * lr.shape[1]}

    return call


def upscale_with_ncnn(model: str, size: str) -> Call:
    from ncnn_script import load_upscaler

    upscale, lr = load_upscaler(model), inputs.make_image(size)
    upscale(inputs.make_image(_WARM_UP_SIZE))
    return lambda: upscale(lr)


def upscale_with_pytorch(model: str, size: str) -> Call:
    """Time spandrel on a .safetensors `model`, or else EUSR of the size of the .npz `model`."""
    import peer_networks
    import spandrel
    import torch

    from eusr_tf.model_io.model_file import read_model

    if model.endswith(".safetensors"):
        network = spandrel.ModelLoader().load_from_file(model).eval().model
    else:
        network = peer_networks.build_eusr(*inputs.get_eusr_sizes(read_model(model).config))
    network = network.to(memory_format=torch.channels_last)  # The faster layout on a CPU.

    @torch.inference_mode()
    def upscale(lr: np.ndarray) -> np.ndarray:
        sr = network(torch.tensor(lr[None]).permute(0, 3, 1, 2) / 255)
        return sr.clamp_(0, 1).mul_(255).round_().byte()[0].permute(1, 2, 0).numpy()

    lr = inputs.make_image(size)
    upscale(inputs.make_image(_WARM_UP_SIZE))
    return lambda: upscale(lr)


def _parse_train_flags(flags: str) -> Any:
    from eusr_tf.cli.parsing import parse
    from eusr_tf.cli.train import Options

    return parse(Options, flags.split(), takes_paths=False)[0]


def train(flags: str, step_count: int) -> Call:
    """Time `step_count` steps with the `flags` of `eusr train`, including the input pipeline."""
    import tensorflow as tf

    from eusr_tf.data.pairs import ImagePair
    from eusr_tf.data.pipeline import PatchSampler, build_dataset
    from eusr_tf.images.resize import downsample_bicubic
    from eusr_tf.training.builder import build_trainer
    from eusr_tf.training.step_runner import StepRunner

    config, hr = _parse_train_flags(flags), inputs.make_image("2040x1356")
    pairs = [ImagePair("", hr, {4: downsample_bicubic(hr, 4)})]
    batches = iter(build_dataset(PatchSampler(pairs, config.patch_size), (4,), config.batch_size))
    trainer = build_trainer(config, config.get_model_config())
    shape = config.batch_size, config.patch_size
    runner = StepRunner(trainer, tf.distribute.get_strategy(), (4,), shape, xla=False)
    runner(batches, 0, 1)
    starts = itertools.count(1, step_count)
    return lambda: [runner(batches, start := next(starts), start + step_count)]


def train_with_pytorch(flags: str, step_count: int, use_bfloat16: bool = False) -> Call:
    import peer_training

    run_step = peer_training.make_step(_parse_train_flags(flags), use_bfloat16)
    run_step()
    return lambda: [run_step() for _ in range(step_count)]


def compute_learned_metrics(size: str, use_pytorch: bool = False) -> Call:
    from eusr_tf.images.resize import downsample_bicubic, resize

    if use_pytorch:
        import peer_metrics

        compute_scores = peer_metrics.LearnedMetrics("vgg16.safetensors")
    else:
        from eusr_tf.metrics.learned import LearnedMetrics

        compute_scores = LearnedMetrics(("lpips_vgg", "dists"), "vgg16.safetensors")
    hr = inputs.make_image(size)
    sr = resize(downsample_bicubic(hr, 4), 4)
    compute_scores(hr[:48, :48], sr[:48, :48])
    return lambda: [compute_scores(hr, sr)]


def compute_metric(name: str, size: str) -> Call:
    """Time the no-reference function `name` of `eusr_tf.metrics`."""
    from eusr_tf import metrics

    compute, image = getattr(metrics, name), inputs.make_image(size)
    compute(inputs.make_image("200x200"))
    return lambda: compute(image)

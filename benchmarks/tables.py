"""The tables of docs/performance.md. Each function yields a header, and then its rows."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Job, Result, compare_jobs

type Rows = Iterator[list[str]]

_UPSCALE = "-m eusr_tf upscale {} --overwrite --output=output.jpg"
_PEER_HEADER = ["Job", "Engine", "Seconds", "Time over eusr_tf", "Peak MB"]
_VGG_GAN_FLAGS = (
    "--model=compact --blocks=12 --phase=gan --losses=c,features:50 --backbone=vgg16 "
    "--discriminator=patch:2,features --vgg_weights=vgg16.safetensors --optimizer=soap "
    "--batch_size=4 --patch_size=25"
)
_SOAP_PERIOD = 19  # SOAP computes new bases once in this many steps.
# Label, the input's suffix, and the arguments of `load`, which are also flags.
_FEATURES: list[tuple[str, str, dict[str, Any]]] = [
    ("`photo`, JPEG to JPEG", ".jpg", {}),
    ("HEIC to JPEG", ".heic", {}),
    ("PNG with alpha, to PNG", ".png", {}),
    ("`--scale=2.5`", ".jpg", {"scale": 2.5}),
    ("`--denoise=0`", ".jpg", {"denoise": 0}),
    ("`--denoise=1 --preserve_tone=false`", ".jpg", {"denoise": 1, "preserve_tone": False}),
    ("`--wrap`", ".jpg", {"wrap": True}),
    ("`--model=sharp --perception=0.5`", ".jpg", {"model": "sharp", "perception": 0.5}),
    ("`--model=bicubic`", ".jpg", {"model": "bicubic"}),
]


def make_job(function_name: str, **arguments: Any) -> Job:
    return Job(function_name, arguments)


def format_seconds(seconds: float) -> str:
    return f"{seconds:#.3g}".rstrip(".") if seconds < 100 else f"{seconds:.0f}"


def format_megabytes(result: Result) -> str:
    return f"{result.peak_bytes / 1e6:,.0f}"


@dataclasses.dataclass(frozen=True)
class Suite:
    """`preset` is "tiny" for a test, "default", or "full", which adds the slowest rows."""

    preset: str

    def get_size(self, size: str) -> str:
        return "20x16" if self.preset == "tiny" else size

    def measure(self, jobs: list[Job], seconds_per_job: float = 0) -> list[Result]:
        is_tiny = self.preset == "tiny"
        return compare_jobs(jobs, 0 if is_tiny else seconds_per_job, in_process=is_tiny)

    def compare_engines(
        self, label: str, jobs: dict[str, Job], seconds_per_job: float, call_count: int = 1
    ) -> Rows:
        """Yield a row for each engine in `jobs`, relative to the first, per one of `call_count`."""
        results = self.measure(list(jobs.values()), seconds_per_job)
        for engine, result in zip(jobs, results, strict=True):
            seconds, ratio = result.seconds / call_count, result.seconds / results[0].seconds
            yield [label, engine, format_seconds(seconds), f"{ratio:.2f}", format_megabytes(result)]
            label = ""

    def time_command(self) -> Rows:
        yield _PEER_HEADER
        size = self.get_size("500x375")
        commands = {
            "`eusr upscale`": (_UPSCALE, False),
            "The same, with empty caches": (_UPSCALE, True),
            "Real-ESRGAN General's ncnn file as `--model`": (
                f"{_UPSCALE} --model=general.param",
                False,
            ),
            "That file in a minimal ncnn script": ("ncnn_script.py general.param {} n.jpg", False),
        }
        jobs = {
            engine: make_job("run_command", arguments=arguments, size=size, is_first=is_first)
            for engine, (arguments, is_first) in commands.items()
        }
        yield from self.compare_engines(f"JPEG of {size}", jobs, 12)

    def time_features(self) -> Rows:
        sizes = list(map(self.get_size, ["500x375", "2000x1500"][: 1 + (self.preset == "full")]))
        yield ["Job", *(f"{name}, {size}" for size in sizes for name in ("Command", "Python"))]
        for label, suffix, options in _FEATURES[: 2 if self.preset == "tiny" else None]:
            flags = " ".join(f"--{name}={value}" for name, value in options.items())
            arguments = f"{_UPSCALE.replace('.jpg', suffix.replace('heic', 'jpg'))} {flags}"
            cells = []
            for size in sizes:
                command = make_job("run_command", arguments=arguments, size=size, suffix=suffix)
                function = make_job("upscale_file", size=size, suffix=suffix, **options)
                cells += [format_seconds(r.seconds) for r in self.measure([command, function])]
            yield [label, *cells]
        arguments, cells = "-m eusr_tf preview {} --overwrite", []
        for size in sizes:
            (result,) = self.measure([make_job("run_command", arguments=arguments, size=size)])
            cells += [format_seconds(result.seconds), ""]
        yield ["`eusr preview`", *cells]

    def time_large_images(self) -> Rows:
        yield ["Network", "Input", "Seconds", "GFLOP/s", "Fraction of `photo`", "Peak MB"]
        paper_size = "2000x1500" if self.preset == "full" else "500x375"
        cases = [
            ("`photo`", "photo", "2000x1500"),
            ("EUSR, 32 filters and 16 blocks", "narrow.npz", "2000x1500"),
            ("`pcl`", "pcl", paper_size),
        ]
        rates = []
        for label, model, size in cases:
            size = self.get_size(size)
            (result,) = self.measure([make_job("upscale_array", model=model, size=size)])
            rates.append(result.flops / result.seconds / 1e9)
            rate, fraction = f"{rates[-1]:.0f}", f"{rates[-1] / rates[0]:.2f}"
            seconds = format_seconds(result.seconds)
            yield [label, size, seconds, rate, fraction, format_megabytes(result)]

    def measure_memory(self) -> Rows:
        yield ["Input", "Output pixels, MB", "Peak MB"]
        sizes = ["2000x1500", "4000x3000", *(["11648x8736"] if self.preset == "full" else [])]
        for size in dict.fromkeys(map(self.get_size, sizes)):
            job = make_job("run_command", arguments=f"{_UPSCALE} --model=minimal.npz", size=size)
            width, height = map(int, size.split("x"))
            yield [
                size,
                f"{48 * width * height / 1e6:,.0f}",
                format_megabytes(*self.measure([job])),
            ]

    def time_networks(self) -> Rows:
        yield _PEER_HEADER
        for label, model, size in (
            ("The paper's network", "paper.npz", "120x80"),
            ("`srvgg`, 32 blocks", "srvgg.safetensors", "320x240"),
            ("`rrdb`, 23 blocks", "rrdb.safetensors", "120x80"),
        ):
            size, peer = self.get_size(size), "PyTorch" if model == "paper.npz" else "spandrel"
            jobs = {
                "eusr_tf": make_job("upscale_array", model=model, size=size),
                peer: make_job("upscale_with_pytorch", model=model, size=size),
            }
            if model == "paper.npz":
                jobs["ncnn"] = make_job("upscale_with_ncnn", model="paper.param", size=size)
            yield from self.compare_engines(f"{label}, {size}", jobs, 6)

    def time_training(self) -> Rows:
        yield _PEER_HEADER
        cases = [
            ("The paper's pretraining step", "--preset=eusr_pretrain --scales=4", 1),
            ("The paper's GAN step", "--preset=eusr_pcl", 1),
            ("A GAN step of `compact` with VGG-16 and SOAP", _VGG_GAN_FLAGS, _SOAP_PERIOD),
        ]
        if self.preset == "tiny":
            flags = "--filters=8 --blocks=1 --upscale_blocks=0 --head_blocks=0 --patch_size=8"
            cases = [("A tiny step", f"{cases[0][1]} {flags}", 1)]
        has_bfloat16 = re.search("avx512_bf16|amx_bf16", Path("/proc/cpuinfo").read_text())
        for label, flags, step_count in cases:
            arguments = {"flags": flags, "step_count": step_count}
            jobs = {
                "eusr_tf": make_job("train", **arguments),
                "PyTorch": make_job("train_with_pytorch", **arguments),
            }
            if has_bfloat16:
                job = make_job("train_with_pytorch", use_bfloat16=True, **arguments)
                jobs["PyTorch, bfloat16"] = job
            yield from self.compare_engines(label, jobs, 9, step_count)

    def time_metrics(self) -> Rows:
        yield _PEER_HEADER
        sizes = {"tiny": ["200x200"], "default": ["480x320"], "full": ["480x320", "2040x1356"]}
        for size in sizes[self.preset]:
            pair_size = "48x48" if self.preset == "tiny" else size
            jobs = {
                "eusr_tf": make_job("compute_learned_metrics", size=pair_size),
                "PyTorch": make_job("compute_learned_metrics", size=pair_size, use_pytorch=True),
            }
            yield from self.compare_engines(f"LPIPS and DISTS, {pair_size}", jobs, 5)
            for label, name in ("NIQE", "niqe"), ("Ma's features", "ma_features"):
                jobs = {"eusr_tf": make_job("compute_metric", name=name, size=size)}
                yield from self.compare_engines(f"{label}, {size}", jobs, 2)


TABLES = {
    "command": Suite.time_command,
    "features": Suite.time_features,
    "large": Suite.time_large_images,
    "memory": Suite.measure_memory,
    "networks": Suite.time_networks,
    "training": Suite.time_training,
    "metrics": Suite.time_metrics,
}

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import EUSR, make_random_model, read_arrays, read_history

from eusr_tf.model_io.model_file import read_model

# SRResNet has batch statistics. Adam would amplify the rounding noise in the gradients of the
# biases before them, so its epsilon is large. That also keeps an update linear in its gradient.
COMMAND = (
    "train --phase=gan --discriminator=patch(widths=(4,4)) --losses=c --init_from=start.npz "
    "--data=photos --patch_size=8 --batch_size=4 --report_every=2 --checkpoint_every=4 "
    "--optimizer=adam(epsilon=100) --learning_rate=0.01 --ema_decay=0.5"
)
# By its own clock, this worker would run fewer steps per call than the chief.
SLOW_WORKER = (
    "import time; clock = time.perf_counter; time.perf_counter = lambda: 1000 * clock()\n"
    "from eusr_tf.cli import run_script; run_script()"
)


def get_relative_error(actual, expected, names):
    actual, expected = (
        np.concatenate([x[name].ravel() for name in names]) for x in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(autouse=True)
def inputs(photos):
    make_random_model(model="srresnet").write(Path("start.npz"))


def assert_like_one_device(run, flags, eusr):
    eusr(f"{COMMAND} {flags} --run_dir=one")
    expected, actual = read_arrays("one/checkpoint.npz"), read_arrays(f"{run}/checkpoint.npz")
    for prefix in ("generator_optimizer/", "discriminator_optimizer/"):
        means = [name for name in expected if name.startswith(prefix) and name.endswith("/mean")]
        assert get_relative_error(actual, expected, means) < 0.01
    initial, expected, actual = (read_model(name).weights for name in ("start.npz", "one", run))
    actual, expected = ({name: w[name] - initial[name] for name in w} for w in (actual, expected))
    for suffixes in (("kernel",), ("moving_mean", "moving_variance")):
        names = [name for name in expected if name.endswith(suffixes)]
        assert get_relative_error(actual, expected, names) < 0.01
    assert dict(read_history(run, "loss/c")) == pytest.approx(
        dict(read_history("one", "loss/c")), rel=1e-4
    )
    assert {replicas for _, replicas in read_history(run, "replicas")} == {2}


def test_two_devices_accumulate_and_clip_as_one_does(eusr):
    flags = "--steps=4 --accumulation_steps=2 --clip_norm=0.5 --learning_rate=1"
    split = (
        "import tensorflow as tf; from eusr_tf.cli import run_script\n"
        "cpu = tf.config.list_physical_devices('CPU')[0]\n"
        "tf.config.set_logical_device_configuration(cpu, "
        "[tf.config.LogicalDeviceConfiguration()] * 2); run_script()"
    )
    subprocess.run(
        [sys.executable, "-c", split, *f"{COMMAND} {flags} --run_dir=two".split()],
        check=True,
        timeout=300,
    )
    assert_like_one_device("two", flags, eusr)


@pytest.fixture
def private_network():
    """A prefix that gives a command only loopback, since workers listen on every interface."""
    command = [
        "unshare",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && echo ready && exec sleep 900",
    ]
    if sys.platform != "linux":
        pytest.skip("network namespaces are Linux's")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if process.stdout.readline() != "ready\n":
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "a network namespace needs root and `ip`"
            )
        yield ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
        process.kill()


def test_two_workers_survive_a_kill(private_network, eusr, request):
    def start_workers(steps):
        workers = []
        for index in range(2):
            cluster = {
                "cluster": {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]},
                "task": {"type": "worker", "index": index},
            }
            command = [
                *private_network,
                *([sys.executable, "-c", SLOW_WORKER] if index else EUSR),
                *COMMAND.split(),
                f"--steps={steps}",
                "--run_dir=two",
            ]
            workers.append(
                subprocess.Popen(command, env={**os.environ, "TF_CONFIG": json.dumps(cluster)})
            )
            request.addfinalizer(workers[-1].kill)
        return workers

    chief, other = start_workers(100_000)
    deadline = time.monotonic() + 300
    while not Path("two/generator.npz").exists():
        assert chief.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    other.kill()
    assert chief.wait(200) != 0
    steps = read_history("two", "loss/c")[-1][0] + 4
    assert [worker.wait(300) for worker in start_workers(steps)] == [0, 0]
    assert_like_one_device("two", f"--steps={steps}", eusr)
    assert len(list(Path("two/tensorboard").iterdir())) == 2  # One for each start of the chief.


def test_an_invalid_cluster_is_rejected(eusr, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {}}')
    assert "TF_CONFIG" in eusr(COMMAND, status=2)

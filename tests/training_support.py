"""Commands and fixtures that the training tests share. PYTEST_DONT_REWRITE"""

import shutil
import sys
from pathlib import Path

import pytest
from metric_inputs import make_seeded_weights
from safetensors.numpy import save_file
from support import BATCH, ROOT, make_random_model

GAN = f"train --phase=gan --data=photos --discriminator=patch --init_from=start.npz {BATCH}"


@pytest.fixture
def start_model():
    make_random_model(skip=True, head_blocks=0).write(Path("start.npz"))


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """A file of seeded VGG-16 weights, for --vgg_weights."""
    path = tmp_path_factory.mktemp("vgg") / "seeded.safetensors"
    save_file(make_seeded_weights()[0], path)
    return path


@pytest.fixture
def write_module(monkeypatch):
    """A function that writes a plugin module, which is forgotten after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = []

    def write_source(name, source):
        Path(f"{name}.py").write_text(source)
        names.append(name)

    yield write_source
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def stored_runs(write_module):
    """The runs gan, soap and muon at step 4, as commit 1479d38 wrote them, with their inputs."""
    shutil.copytree(ROOT / "tests/data/runs_v2", ".", dirs_exist_ok=True)
    for name in ("gan", "soap", "muon"):
        shutil.copy("start.npz", name)
    write_module(
        "small_nets",
        "from keras import Sequential, layers\n"
        "def Critic():\n"
        "    hidden = layers.Conv2D(4, 4, strides=2, activation='leaky_relu')\n"
        "    return Sequential([layers.Rescaling(1 / 255), hidden, layers.Conv2D(1, 3)])\n",
    )

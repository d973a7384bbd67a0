"""Random sequences of all the commands that write files: no input or foreign file ever changes."""

import os
import random
from pathlib import Path

import pytest
from support import BATCH, make_random_model, make_texture, save_image, write_photos

from eusr_tf.cli import main
from eusr_tf.storage.files import PARTIAL

# The commands draw their outputs from the same few paths, so that they collide.
DIRECTORIES = ["photos", "models", "one", "two", "new/../one", "link", "."]
FILE_NAMES = {
    "upscale": ["0.png", "0_x4.png", "1_x4.png"],
    "preview": ["0.png", "0_preview.png"],
    "evaluate": ["0.png", "bicubic_photos.json", "scores.json"],
    "compare": ["table.md", "table.csv", "differences.md"],
    "export": ["start.npz", "model.param", "model.bin"],
    "train": ["config.flags", "history.jsonl", "start.npz", "generator.npz", "best.npz"],
}
SEED_COUNT = int(os.environ.get("EUSR_TEST_SEEDS", 1))  # Each takes about ten seconds.


def make_arguments(command, directory, rng):
    """Return random arguments of `command` that write into `directory`."""
    output = f"--output={directory}/{rng.choice(FILE_NAMES[command])}"
    metrics = "--hr=photos --model=bicubic --metrics=psnr"
    choices = {
        "upscale": [
            f"photos --model=bicubic --output={directory}",
            f"photos/0.png --model=bicubic {output}",
        ],
        "preview": [f"photos/0.png --model=bicubic --crop=0,0,8,8 {output}"],
        "evaluate": [f"{metrics} {output}", f"{metrics} --save_dir={directory}"],
        "compare": [f"models/scores.json --output={directory}"],
        "export": [f"--model=models/start.npz --format=ncnn {output}"],
        "train": [
            f"--data=photos --init_from=models/start.npz --steps=1 --run_dir={directory} {BATCH}"
        ],
    }
    return [command, *rng.choice(choices[command]).split()]


def read_files(paths):
    return {path: path.read_bytes() if path.exists() else None for path in paths}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_no_command_sequence_changes_input_or_foreign_file(seed, eusr, capsys):
    rng = random.Random(seed)
    write_photos(Path("photos"), size=(40, 40))
    make_random_model(model="compact").write(Path("models/start.npz"))
    eusr("evaluate --hr=photos --model=bicubic --metrics=psnr --output=models/scores.json")
    Path("link").symlink_to("photos")
    photos = list(Path("photos").iterdir())
    inputs = {"export": [Path("models/start.npz")], "compare": [Path("models/scores.json")]}
    user_files = read_files([*photos, *Path("models").iterdir()])

    steps = [*FILE_NAMES, *(3 * [name for name in FILE_NAMES if name != "train"])]
    rng.shuffle(steps)
    statuses = set()
    for index, command in enumerate(steps):
        directory = rng.choice(DIRECTORIES)
        path = Path(os.path.realpath(directory), rng.choice(FILE_NAMES[command]))
        path = path.relative_to(Path.cwd())
        if rng.random() < 0.5 and path not in user_files:  # The user takes an output's name.
            if path.suffix == ".png":
                save_image(path, make_texture(40, 40, 10 + index))
            else:
                path.parent.mkdir(exist_ok=True)
                path.write_text(f"My notes {index}\n")
            user_files |= read_files([path])

        arguments = make_arguments(command, directory, rng)
        replaceable = set()
        if command != "train" and rng.random() < 0.3:
            arguments.append("--overwrite")
            # That may replace the command's own output paths, but never its inputs.
            replaceable = {file for file in user_files if file.parent == path.parent}
            replaceable -= {*photos, *inputs.get(command, [])}
        status = main(arguments)
        printed = "".join(capsys.readouterr())
        statuses.add(status)
        after = read_files(user_files)
        changed = {file for file in user_files if after[file] != user_files[file]}
        assert changed <= replaceable, (arguments, printed)
        assert not list(Path().rglob(f"{PARTIAL}*")), arguments
        for file in changed:  # The user restores it.
            file.write_bytes(user_files[file])
    assert statuses == {0, 2}

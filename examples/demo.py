"""`make demo`: trains both phases on scikit-image's photos, scores them and draws crops."""

import shutil
import sys
from importlib import resources
from pathlib import Path

from eusr_tf.cli import main

DIRECTORY = Path("runs/demo")
PHOTOS = {
    "train": [
        *("astronaut.png", "brick.png", "camera.png", "coins.png", "grass.png", "gravel.png"),
        *("ihc.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg", "text.png"),
    ],
    "held_out": ["chelsea.png", "coffee.png"],
}
GAN = (
    f"--phase=gan --init_from={DIRECTORY}/pretrain --run_dir={DIRECTORY}/gan --losses=c,d,dct,band "
    "--discriminator=patch --adversarial_weight=2 --optimizer=adam --learning_rate=3e-4 "
    "--beta1=0.5 --beta2=0.99 --steps=1000 --decay_steps=500,1000 --best_by=ssim"
)


def run_command(command: str) -> None:
    print(f"\n$ eusr {command}", flush=True)
    if status := main(command.split()):
        sys.exit(status)


if __name__ == "__main__":
    for split, names in PHOTOS.items():
        (DIRECTORY / split).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(str(resources.files("skimage") / "data" / name), DIRECTORY / split)
    run_command(f"train --preset=demo --data={DIRECTORY}/train")
    run_command(f"train --preset=demo --data={DIRECTORY}/train {GAN}")
    models = {"bicubic": "bicubic", "pretrain": DIRECTORY / "pretrain", "gan": DIRECTORY / "gan"}
    for name, model in models.items():
        run_command(
            f"evaluate --hr={DIRECTORY}/held_out --model={model} --metrics=rmse,psnr,ssim "
            f"--output={DIRECTORY}/{name}.json"
        )
    run_command(
        f"compare {' '.join(f'{DIRECTORY}/{name}.json' for name in models)} "
        f"--crops=chelsea,coffee --output={DIRECTORY}/report"
    )
    print(f"\nBefore and after: {DIRECTORY}/report/crops_held_out_chelsea.png")

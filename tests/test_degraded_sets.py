import subprocess
import sys
from pathlib import Path

from support import ROOT

import eusr_tf


def test_degraded_sets_are_seeded_and_can_be_scored(photos):
    for directory in ("first", "second"):
        script = ROOT / "benchmarks/degraded_sets.py"
        subprocess.run([sys.executable, script, photos, directory], check=True)
    assert Path("first/worn/0.jpg").read_bytes() == Path("second/worn/0.jpg").read_bytes()
    clean, jpeg, worn = (
        eusr_tf.evaluate(photos, lr=lr, model="bicubic", metrics="psnr")["mean"]["psnr"]
        for lr in (None, "first/jpeg", "first/worn")
    )
    assert clean > jpeg > worn

"""The same as `eusr train`. See `python train.py --help`."""

from eusr_tf.cli import run_script

if __name__ == "__main__":
    run_script("train")

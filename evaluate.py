"""The same as `eusr evaluate`. See `python evaluate.py --help`."""

from eusr_tf.cli import run_script

if __name__ == "__main__":
    run_script("evaluate")

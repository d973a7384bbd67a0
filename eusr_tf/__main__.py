"""`python -m eusr_tf`: the same as `eusr`."""

from eusr_tf.cli import run_script

run_script()

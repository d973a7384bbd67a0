"""Training: the input pipeline, the step and the loop around it."""

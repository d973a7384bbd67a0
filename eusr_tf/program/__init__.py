"""A generator as a short list of operations, which runs on a CPU without TensorFlow.

`graph` is the data structure, `tracing` converts a Keras model to it, and `cache` stores the
result. `fusion` merges operations into convolutions, and `executor` streams an image through them.
"""

"""From a directory or a download to batches."""

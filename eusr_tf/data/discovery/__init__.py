"""Finds image files in a directory, and pairs HR files with LR and SR files."""

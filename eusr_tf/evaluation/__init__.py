"""Scores of image sets, and reports that compare them."""

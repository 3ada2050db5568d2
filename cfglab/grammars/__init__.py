"""Grammars beyond the paper's five: files in other notations, random families, and re-weighting."""

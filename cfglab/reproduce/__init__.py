"""Runs the experiments of both papers, and writes the results page."""

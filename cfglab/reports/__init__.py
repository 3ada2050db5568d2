"""The tables and figures of the analyses. They show results, and compute none."""

"""Sequences that lie end to end, as one long row under a mask."""

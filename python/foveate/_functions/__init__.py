"""Mask and score functions: the recorder, and what the ready ones share."""

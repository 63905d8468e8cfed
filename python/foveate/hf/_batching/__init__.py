"""Transformers' continuous batching, on `paged_attention`."""

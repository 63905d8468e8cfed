"""Attention in which each query selects its own blocks of keys."""

"""PyTorch's `scaled_dot_product_attention`, as mask and score functions."""

"""Tensors, streams and numbers, in the form that the extension module takes."""

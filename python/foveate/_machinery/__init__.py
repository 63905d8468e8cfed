"""Operators, autograd, Dynamo and DTensor."""

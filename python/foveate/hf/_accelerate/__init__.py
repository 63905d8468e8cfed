"""What `accelerate` runs in place of the modules that would build L x S tensors.

Each replacement takes the module, and its arguments by name.
"""

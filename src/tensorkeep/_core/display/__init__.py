"""A table of tensors as people look at it."""

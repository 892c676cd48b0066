"""Functions from one table of lazy tensors to another. None reads data, and all pickle."""

"""Makes deltas, and applies them to live tensors. `read/delta.py` opens and applies them lazily."""

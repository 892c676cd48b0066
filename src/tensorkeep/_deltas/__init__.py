"""Deltas: their record and codes, making one, and applying one lazily or to live tensors."""

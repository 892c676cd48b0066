"""Whole-checkpoint jobs, each a stream over the reader and the writer."""

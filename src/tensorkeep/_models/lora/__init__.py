"""Merges a LoRA into its base model.

parts        reads an adapter, as peft, diffusers, kohya and mlx-lm write it
placing      finds where each of its parts goes, by the base's own names
applying     chooses between those, and the names that transformers gives them once loaded
merging      adds the factors to a weight, lazily
"""

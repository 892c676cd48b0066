"""Merges a LoRA into its base model.

files        reads an adapter, as peft, diffusers and kohya write it
placing      finds where each of its parts goes, by the base's own names
live         asks transformers what the model is called and how it is laid out once loaded
conversion   turns stored tensors into those live ones, and back
applying     chooses between those two ways
merging      adds the factors to a weight, lazily
"""

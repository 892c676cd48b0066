"""Quantises weights with no data, in the layout of compressed-tensors.

arithmetic   codes and scales as lazy tensors
schemes      what each scheme stores for a weight, and its config
choosing     which layers to take, and what the loader must be told of the others
adapter      `adapters.quantize`
"""

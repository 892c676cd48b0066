"""Model folders as transformers reads them: the weights, a config that fits them, and the rest.

config   edits config.json to follow from the new weights
files    chooses the other files, such as the tokenizer's
saving   `save_pretrained`, which writes all three
"""

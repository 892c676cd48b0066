"""Model folders as their loaders read them: the weights, a config that fits them, and the rest.

naming       gives a training step the names that its base has
config       makes the few edits of config.json that follow from the new weights
layers       those among them that follow from layers that moved
checking     builds the result with transformers, and compares it with the weights
side_files   chooses the other files, such as the tokenizer's
folder       puts those together, before anything is written
committing   replaces a folder's files as one unit
saving       `save_pretrained`
pipeline     a diffusers pipeline, which is a folder of such folders
"""

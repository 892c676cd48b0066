"""What knows of models: LoRA, model folders, and the layouts of frameworks.

`live` asks transformers what a model is called and how it is laid out once loaded, and `conversion`
turns stored tensors into those live ones and back.
"""

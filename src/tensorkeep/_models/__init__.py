"""What knows of models: LoRA, model folders, and the layouts of frameworks."""

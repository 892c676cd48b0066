"""LoRA: `files` reads an adapter, `placing` finds where its parts go, and `merging` adds them."""

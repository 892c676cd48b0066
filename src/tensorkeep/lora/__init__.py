"""LoRA: `files` reads an adapter, `placing` finds each part's place, and `merging` does the sums."""

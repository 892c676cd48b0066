"""The safetensors format: its dtypes, header, shard index and our records. It does no I/O."""

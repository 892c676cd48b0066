"""The core: a header codec, a reader and a writer, and the lazy tensors that pass between them."""

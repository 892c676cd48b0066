"""Quantised weights: `signs` recognises them, `schemes` says what each layout means, `operations`
does the unpacking and scaling that all share, and `dequantize` applies them to a table."""

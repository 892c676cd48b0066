"""Quantised weights: `signs` recognises them, `schemes` says what each layout means, and
`operations` does the unpacking and scaling that all share."""

"""One module for each source format, and `open`, which picks among them by content."""

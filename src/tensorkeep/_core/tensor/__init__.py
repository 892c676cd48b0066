"""The lazy tensor: it knows its dtype and shape, and gives its values in bounded blocks."""

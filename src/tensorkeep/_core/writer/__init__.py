"""The one writer: plan everything, then emit it."""

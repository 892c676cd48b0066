"""A training run's folder of numbered steps: saving, rotating and resuming."""

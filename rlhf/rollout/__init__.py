"""Sampling from the model being trained, in the same process."""

"""Measuring a model: held-out metrics, comparisons, and the commands that look at one."""

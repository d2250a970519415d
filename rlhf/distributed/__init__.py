"""The processes of a run, with their devices and precision."""

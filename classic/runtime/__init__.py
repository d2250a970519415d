"""What every run needs, in either package: settings, the run folder, checkpoints and the loop."""

"""What a run tells people: the terminal, progress, trackers and timing."""

"""The operating system and the processes: files, signals, seeds and ranks."""

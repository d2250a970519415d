"""What the algorithms are built from: the engine, the optimiser, and the online and offline trainers."""

"""Three separate ranges of seeds, for the episodes that train a policy, choose the best one, and report on it.

All are below 2³¹, which any environment accepts.
"""

TRAINING_SEEDS = 2**30
SELECTION_SEED = TRAINING_SEEDS


def report_seed(run_seed: int) -> int:
    """The first seed of a run's reported episodes."""
    return SELECTION_SEED + 2**16 * (1 + run_seed % 2**13)

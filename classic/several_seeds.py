"""One config on several seeds, side by side, with a summary over them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from classic.config import Config, seed_list
from classic.parallel import in_parallel
from classic.runtime.errors import UserError
from classic.runtime.folder import claim
from classic.runtime.loop import announce
from classic.runtime.statistics import bootstrap_interval, interquartile_mean
from classic.runtime.terminal import say
from classic.runtime.trainer import Run
from classic.runtime.verdict import SAME


def train_seeds(config: Config, train_one: Callable[[Config], Run]) -> Run:
    seeds, started = seed_list(config.seeds, config.seed), time.perf_counter()
    if not seeds or not config.eval_episodes:
        raise UserError("--seeds needs at least one seed, and --eval-episodes above 0 to compare them.")
    with claim(f"classic train {config.algorithm}", config) as folder:
        folder.begin({}, {})
        configs = [replace(config, seed=seed, seeds=(), out=str(folder.path / f"seed-{seed}")) for seed in seeds]
        runs = []
        for seed, run in zip(seeds, in_parallel([partial(train_one, each) for each in configs]), strict=True):
            say(f"seed {seed}: return {run.summary['after']['return']:.1f}")
            runs.append(run)

        summary: dict[str, Any] = {"seeds": seeds, "seconds": time.perf_counter() - started, "world_size": 1}
        for moment in ("before", "after"):
            returns = [run.summary[moment]["return"] for run in runs]
            middle, interval = interquartile_mean(np.array(returns)), bootstrap_interval(returns, interquartile_mean)
            summary[moment] = {"return": float(middle), "interval": list(interval), "returns": returns}
        summary["verdict"] = _verdict(runs)
        folder.write_summary(summary)
        folder.write_report({})
    say(f"Interquartile mean {middle:.1f}, 95% interval {interval[0]:.1f} to {interval[1]:.1f}.")
    announce(folder.path, summary)
    return Run(folder.path, summary)


def _verdict(runs: Sequence[Run]) -> dict[str, Any]:
    """What most of the seeds show, so that one lucky seed decides nothing."""
    counts = Counter(run.summary["verdict"]["outcome"] for run in runs)
    commonest, count = counts.most_common(1)[0]
    outcome = commonest if 2 * count > len(runs) else SAME
    before, after = ([run.summary[moment]["return"] for run in runs] for moment in ("before", "after"))
    spans = " → ".join(f"{min(returns):.4g} to {max(returns):.4g}" for returns in (before, after))
    tally = ", ".join(f"{name} on {count}" for name, count in counts.most_common())
    return {
        "outcome": outcome,
        "text": f"{outcome.capitalize()}: return {spans} ({len(runs)} seeds: {tally}).",
        "comparisons": [],
    }

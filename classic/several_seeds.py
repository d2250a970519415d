"""One config on several seeds, side by side, with a summary over them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from classic.config import Config, seed_list
from classic.parallel import in_parallel
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from classic.runtime.overrides import Overrides
from classic.runtime.run.folder import claim
from classic.runtime.run.loop import announce
from classic.runtime.run.trainer import Run
from classic.runtime.statistics import bootstrap_interval, interquartile_mean
from classic.runtime.verdict import BETTER, FEWEST_SEEDS, SAME, compare_seeds
from classic.trainer import NEXT_STEP


def train_seeds(config: Config, train_one: Callable[[int, Path, Overrides], Run], overrides: Overrides) -> Run:
    seeds, started = seed_list(config.seeds, config.seed), time.perf_counter()
    if not seeds or not config.eval_episodes:
        raise UserError("--seeds needs at least one seed, and --eval-episodes above 0 to compare them.")
    with claim(f"classic train {config.algorithm}", config) as folder:
        folder.begin({}, {})
        methods = {"seed": overrides} | ({"built-in": Overrides()} if overrides != Overrides() else {})
        jobs = [(seed, folder.path / f"{name}-{seed}", each) for name, each in methods.items() for seed in seeds]
        runs = []
        for run in in_parallel([partial(train_one, *job) for job in jobs]):
            say(f"{run.path.name.replace('seed-', 'seed ')}: return {run.summary['after']['return']:.1f}")
            runs.append(run)
        runs, built_in = runs[: len(seeds)], runs[len(seeds) :]

        summary: dict[str, Any] = {"seeds": seeds, "seconds": time.perf_counter() - started, "world_size": 1}
        summary |= {moment: _over_seeds(runs, moment) for moment in ("before", "after")}
        if built_in:
            summary["built_in"] = _over_seeds(built_in, "after")
        summary["verdict"] = _against_the_built_in(summary) if built_in else _verdict(runs)
        folder.write_summary(summary)
        folder.write_report({})
    low, high = summary["after"]["interval"]
    say(f"Interquartile mean {summary['after']['return']:.1f}, 95% interval {low:.1f} to {high:.1f}.")
    announce(folder.path, summary)
    return Run(folder.path, summary)


def _over_seeds(runs: Sequence[Run], moment: str) -> dict[str, Any]:
    returns = [run.summary[moment]["return"] for run in runs]
    middle, interval = interquartile_mean(np.array(returns)), bootstrap_interval(returns, interquartile_mean)
    return {"return": float(middle), "interval": list(interval), "returns": returns}


def _against_the_built_in(summary: dict[str, Any]) -> dict[str, Any]:
    ours, theirs, count = summary["after"], summary["built_in"], len(summary["seeds"])
    outcome = compare_seeds(ours["returns"], theirs["returns"])
    text = f"{outcome.capitalize()}: return {ours['return']:.4g} with your functions, against {theirs['return']:.4g}"
    text += f" built in (interquartile means of {count} seeds)."
    if outcome == SAME:
        enough = "more seeds, or fewer steps if both solve the task"
        text += f" Try {enough if count >= FEWEST_SEEDS else f'at least {FEWEST_SEEDS} seeds'}."
    return {"outcome": outcome, "text": text, "comparisons": []}


def _verdict(runs: Sequence[Run]) -> dict[str, Any]:
    """What most of the seeds show, so that one lucky seed decides nothing."""
    counts = Counter(run.summary["verdict"]["outcome"] for run in runs)
    commonest, count = counts.most_common(1)[0]
    outcome = commonest if 2 * count > len(runs) else SAME
    before, after = ([run.summary[moment]["return"] for run in runs] for moment in ("before", "after"))
    spans = " → ".join(f"{min(returns):.4g} to {max(returns):.4g}" for returns in (before, after))
    tally = ", ".join(f"{name} on {count}" for name, count in counts.most_common())
    advice = "" if outcome == BETTER else f" {NEXT_STEP}"
    return {
        "outcome": outcome,
        "text": f"{outcome.capitalize()}: return {spans} ({len(runs)} seeds: {tally}).{advice}",
        "comparisons": [],
    }

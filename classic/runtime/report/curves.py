"""The charts of metrics over the course of training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from classic.runtime.report.charts import Chart, Series
from classic.runtime.report.runs import Family, StoredRun

MOST_POINTS = 120
# In the order shown. Any other figure in the log, such as a reward's parts, comes after these.
_TITLES = {
    "reward": "Reward",
    "judge": "Judge (never trained on)",
    "return": "Return",
    "accuracy": "Accuracy",
    "kl": "KL",
    "length": "Tokens per reply",
    "finished": "Share of replies that finish",
    "entropy": "Entropy",
    "groups_with_signal": "Share of groups whose rewards differ",
    "loss": "Loss",
    "value_loss": "Value loss",
    "grad_norm": "Gradient norm",
    "reward_std": "Spread of the rewards",
    "kl_coef": "KL coefficient",
    "sampler_gap": "Largest gap between sampler and trainer",
}
_NOT_DRAWN = {"step", "seconds", "epoch", "episodes", "completion_tokens"}
_POLICY_LOSS = "A policy's loss does not fall as it learns. Read the reward or the return."


def curves(families: Sequence[Family]) -> list[Chart]:
    logged = {name: None for family in families for run in family.runs for line in run.metrics for name in line}
    others = [name for name in logged if name not in _NOT_DRAWN and not name.startswith("eval_")]
    charts = []
    main = {"reward", "judge", "return", "accuracy", "kl" if "kl" in logged else "loss"} - (
        {"loss"} if "return" in logged else set()
    )
    for name in dict.fromkeys([*_TITLES, *others]):
        note = _POLICY_LOSS if name == "loss" and logged.keys() & {"reward", "return"} else ""
        charts.append(Chart(_TITLES.get(name, name), "step", list(_against_step(families, name)), note, name in main))
        if name == "kl":
            note = "What the reward cost in distance from the starting model. Up and to the left is better."
            charts.append(Chart("Reward against KL", "KL per token", list(_reward_against_kl(families)), note))
    return [chart for chart in charts if chart.series]


def _against_step(families: Sequence[Family], name: str) -> Iterator[Series]:
    alone = len(families) == 1
    for colour, family in enumerate(families):
        if training := _across_seeds([_training(run, name) for run in family.runs]):
            yield replace(training, name="training" if alone else family.name, colour=colour)
        if held_out := _across_seeds([_held_out(run, name) for run in family.runs]):
            label = "held out" if alone else f"{family.name}, held out"
            ends = [_held_out(family.runs[0], f"{name}_{end}") for end in ("low", "high")]
            if len(family.runs) == 1 and all(np.array_equal(each[0], held_out.x) for each in ends):
                held_out = replace(held_out, band=(ends[0][1], ends[1][1]))
            yield replace(held_out, name=label, colour=colour + alone, style="marked")


def _reward_against_kl(families: Sequence[Family]) -> Iterator[Series]:
    for colour, family in enumerate(families):
        points = [_thinned([(line.get("kl"), line.get("reward")) for line in run.metrics]) for run in family.runs]
        x, y = np.concatenate(points, 1)
        if len(x):
            yield Series(family.name if len(families) > 1 else "training steps", colour, x, y, "dots")


def _training(run: StoredRun, name: str) -> np.ndarray:
    return _thinned([(line["step"], line.get(name)) for line in run.metrics])


def _held_out(run: StoredRun, name: str) -> np.ndarray:
    before, after = run.known.get("before", {}), run.summary.get("after", {})
    values = {0: before.get(name)} | {line["step"]: line.get(f"eval_{name}") for line in run.metrics}
    if values.get(step := after.get("policy_step", run.summary.get("steps", run.step))) is None:
        values[step] = after.get(name)
    return _thinned(sorted(values.items()))


def _thinned(points: Sequence[tuple[object, object]]) -> np.ndarray:
    """The points that are numbers, with neighbours averaged where there are too many to see. → [2, points]."""
    kept = np.array([each for each in points if all(isinstance(value, int | float) for value in each)], float)
    if len(kept) > MOST_POINTS:
        kept = np.array([part.mean(0) for part in np.array_split(kept, MOST_POINTS)])
    return kept.reshape(-1, 2).T


def _across_seeds(seeds: Sequence[np.ndarray]) -> Series | None:
    """The mean curve, in a band from the lowest seed to the highest."""
    if not (seeds := [each for each in seeds if each.size]):
        return None
    x = max(seeds, key=lambda each: each[0, -1] - each[0, 0])[0]
    ys = np.array([np.interp(x, each[0], each[1], left=np.nan, right=np.nan) for each in seeds])
    band = (np.nanmin(ys, 0), np.nanmax(ys, 0)) if len(seeds) > 1 else None
    return Series("", 0, x, np.nanmean(ys, 0), band=band)

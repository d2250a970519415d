"""Runs that were measured in the same way, ranked against each other."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from classic.runtime.report.runs import Family, StoredRun
from classic.runtime.verdict import FEWEST_SEEDS, WORSE, compare_seeds

_FEW_CUT_OFF = 0.1


@dataclass(frozen=True)
class Place:
    name: str
    results: list[float]
    """One for each seed."""
    standing: str

    @property
    def mean(self) -> float:
        return fmean(self.results)


@dataclass(frozen=True)
class Ranking:
    figure: str
    places: list[Place]


def rankings(families: Sequence[Family]) -> list[Ranking]:
    contests: dict[tuple[str, str], dict[str, list[StoredRun]]] = {}
    for family in families:
        for run in family.runs:
            if comparisons := run.verdict["comparisons"]:
                first = next((each for each in comparisons if each["figure"] != "scored_rate"), comparisons[0])
                contest = contests.setdefault((first["figure"], _test_of(run, first["figure"])), {})
                contest.setdefault(family.name, []).append(run)
    return [_ranked(figure, results) for (figure, _), results in contests.items() if len(results) > 1]


def _test_of(run: StoredRun, figure: str) -> str:
    """All that has to be the same for two runs' metrics to be comparable."""
    settings, setup = run.settings, run.record.get("setup", {})
    test = [settings.get(name) for name in ("env", "env_kwargs", "max_episode_steps", "max_new_tokens")]
    test += [
        setup.get("environment"),
        settings.get("eval_temperature"),
        setup.get("held_out_prompts") or setup.get("held_out_data"),
    ]
    if figure in ("reward", "judge"):
        test += [setup.get(f"{figure}_parts"), settings.get(figure), run.summary.get("fingerprints", {}).get(figure)]
    elif figure == "loss":  # It is per token, so the tokenizer counts.
        test += [setup.get("held_out_data"), setup.get("prompt_format")]
    return json.dumps(test)


def _ranked(figure: str, families: dict[str, list[StoredRun]]) -> Ranking:
    results = {name: [run.summary["after"].get(figure) or 0.0 for run in runs] for name, runs in families.items()}
    sign = -1 if figure == "loss" else 1
    merits = {name: [sign * each for each in seeds] for name, seeds in results.items()}
    first, *others = sorted(merits, key=lambda name: -fmean(merits[name]))

    def standing(name: str) -> str:
        if (cut_off := 1 - fmean(run.summary["after"].get("finished", 1) for run in families[name])) > _FEW_CUT_OFF:
            return f"{cut_off:.0%} of its replies were cut off, so compare them with `rlhf eval --baseline`"
        if compare_seeds(merits[name], merits[first]) == WORSE:
            return "worse than the first"
        if min(len(merits[name]), len(merits[first])) < FEWEST_SEEDS:
            return f"it takes {FEWEST_SEEDS} seeds of each to tell it from the first"
        return "not distinguishable from the first"

    return Ranking(
        figure, [Place(name, results[name], standing(name) if name != first else "") for name in (first, *others)]
    )

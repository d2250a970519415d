"""What a run's metrics show that its verdict does not."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from classic.runtime.verdict import BETTER, WORSE

LENGTH_FACTOR, ENTROPY_FACTOR, LENGTH_CORRELATION = 1.5, 4.0, 0.5
_FEWEST_STEPS, _FEWEST_TOKENS = 4, 4

Lines = Sequence[Mapping[str, Any]]


class Diagnostic(NamedTuple):
    name: str
    text: str


def diagnostics(summary: Mapping[str, Any], metrics: Lines) -> list[Diagnostic]:
    return [*_hacking(summary, metrics), *_drift(metrics), *_length_bias(summary.get("after", {}))]


def _hacking(summary: Mapping[str, Any], metrics: Lines) -> Iterator[Diagnostic]:
    found = {each["figure"]: each for each in summary.get("verdict", {}).get("comparisons", ())}
    advice = "Read the replies, and raise --kl-coef or fix the reward."
    for name in ("judge", "accuracy"):
        checks = [(line.get(f"eval_{name}"), line.get("eval_reward"), line["step"]) for line in metrics]
        checks = [each for each in checks if None not in each]
        if not found:  # it is still going, and has no interval to go by
            first = summary.get("before", {})
            if checks and None not in (first.get(name), first.get("reward")):
                truth, reward, _ = checks[-1]
                if truth < first[name] and reward > first["reward"]:
                    yield Diagnostic(
                        "Possible reward hacking", f"So far the reward has risen, and the {name} has fallen."
                    )
            continue
        truth, reward = found.get(name), found.get("reward")
        if not (truth and reward and reward["outcome"] == BETTER and truth["change_low"] is not None):
            continue
        rise = f"The reward rose by {reward['change']:.3g}, but the held-out {name}"
        peak, reward_then, step = max(checks, default=(truth["after"], 0, 0))
        if truth["outcome"] == WORSE:
            yield Diagnostic("Reward hacking", f"{rise} fell by {-truth['change']:.3g}. {advice}")
        elif peak - truth["after"] > truth["change_high"] - truth["change_low"] and reward["after"] >= reward_then:
            fall = f"peaked at {peak:.3g} at step {step:,}, and fell to {truth['after']:.3g}"
            yield Diagnostic("Reward hacking", f"{rise} {fall}. {advice}")
        elif truth["outcome"] != BETTER:
            yield Diagnostic("Possible reward hacking", f"{rise} did not follow. Read the replies.")


def _drift(metrics: Lines) -> Iterator[Diagnostic]:
    lengths, entropies = _start_and_end(metrics, "length"), _start_and_end(metrics, "entropy")
    if not lengths:  # it writes no replies. In control, a policy's entropy is meant to fall
        return
    if max(lengths) > max(LENGTH_FACTOR * min(lengths), min(lengths) + _FEWEST_TOKENS):
        change = f"Replies went from {lengths[0]:.0f} to {lengths[1]:.0f} tokens."
        yield Diagnostic("Length drift", f"{change} Check that the reward is meant to favour that.")
    if entropies and ENTROPY_FACTOR * entropies[1] < entropies[0]:
        change = f"Entropy fell from {entropies[0]:.3g} to {entropies[1]:.3g}, so the policy explores little."
        yield Diagnostic("Entropy collapse", f"{change} If it has more to learn, lower --lr or raise --kl-coef.")


def _length_bias(after: Mapping[str, Any]) -> Iterator[Diagnostic]:
    if abs(correlation := after.get("length_correlation") or 0) > LENGTH_CORRELATION:
        drift = "longer" if correlation > 0 else "shorter"
        text = f"Scores follow length (correlation {correlation:.2f}), so training on them favours {drift} replies."
        yield Diagnostic("Length bias", text)
    if (
        "longer_wins" in after
        and (by_length := max(after["longer_wins"], 1 - after["longer_wins"])) > after["accuracy"]
    ):
        yield Diagnostic("No better than length", f"Length alone ranks {by_length:.1%} of the held-out pairs rightly.")


def _start_and_end(metrics: Lines, name: str) -> tuple[float, float] | None:
    """The means of the first and the last fifth of the run, or of 10 steps if that is less: drift can be quick."""
    values = [line[name] for line in metrics if line.get(name) is not None]
    count = min(max(len(values) // 5, 2), 10)
    return (fmean(values[:count]), fmean(values[-count:])) if len(values) >= _FEWEST_STEPS else None

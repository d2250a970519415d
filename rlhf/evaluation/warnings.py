"""Ways in which an online run goes wrong without failing, each told with the setting to change."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from classic.runtime.run.trainer import Metrics
from rlhf.rewards.mix import RewardMix

# In nats per token. Text that is steered hard but still reads well is below 1.
KL_TOO_HIGH = 2.0


def online_warnings(recent: Sequence[Metrics], max_new_tokens: int, *, rewards_finishing: bool) -> dict[str, str]:
    concerns, stretch = {}, f"the last {len(recent)} steps" if len(recent) > 1 else "the last step"
    if not any(line.get("groups_with_signal", line["reward_std"]) for line in recent):
        in_groups = "groups_with_signal" in recent[-1]
        concerns["signal"] = (
            f"In {stretch}, the replies {'to each prompt' if in_groups else 'of each step'} all got the same reward, "
            "so there was no learning signal. If they are all wrong, give easier prompts, partial credit or more "
            "--max-new-tokens. To vary them, raise --temperature or --group-size."
        )
    if (kl := min(line.get("kl") or 0 for line in recent[-2:])) > KL_TOO_HIGH:
        concerns["kl"] = (
            f"The KL from the starting model has risen to {kl:.3g} per token, where text usually stops making sense. "
            "Read samples.jsonl, and start again with a lower --lr or a higher --kl-coef."
        )
    if (finished := fmean(line["finished"] for line in recent)) < 0.5:
        concerns["cut off"] = (
            f"In {stretch}, {1 - finished:.0%} of the replies were cut off at {max_new_tokens} tokens. "
            "If they are meant to end, raise --max-new-tokens, or "
            + ("the weight of the `finished` reward." if rewards_finishing else "add --reward finished=0.1.")
        )
    for tool in (name.removeprefix("calls/") for name in recent[-1] if name.startswith("calls/")):
        if 0 < sum(line[f"errors/{tool}"] for line in recent) == sum(line[f"calls/{tool}"] for line in recent):
            concerns[f"tool {tool}"] = (
                f"In {stretch}, every call of {tool} failed. samples.jsonl shows the errors. "
                "If the tool works only in the main thread, add --tool-timeout 0."
            )
    if (full := fmean(line.get("out_of_context", 0) for line in recent)) > 0.1:
        concerns["context"] = (
            f"In {stretch}, {full:.0%} of the episodes filled the model's context, and were stopped there. "
            "Lower --max-response-length or --max-new-tokens."
        )
    return concerns


def flawed_reward_models(mixes: Iterable[RewardMix]) -> dict[str, str]:
    advice = "so its scores may mean little. Train it on more pairs, or check with a --judge."
    flawed = [model for mix in mixes for model in mix.models if model.lineage.flaw]
    return {f"model {each.name}": f"The reward model {each.name} {each.lineage.flaw}, {advice}" for each in flawed}

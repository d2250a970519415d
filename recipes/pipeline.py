"""The whole pipeline on bundled data: SFT, a reward model, then PPO and GRPO against that reward model.

accelerate launch recipes/pipeline.py [--out FOLDER] [--seed N] [--kl-coef B] [--resume]

distilgpt2 learns to write positive reviews. The policies never see the sentiment classifier that judges them.
"""

from dataclasses import dataclass
from typing import Any

import rlhf
from classic.runtime.config import Amount, PositiveCount, Seed, Settings


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """SFT, a reward model, then PPO and GRPO."""

    model: str = "distilbert/distilgpt2"
    data: str = rlhf.bundled_data("reviews")
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
    out: str = "runs/pipeline"
    """Each stage's run folder goes in here."""
    seed: Seed = 0
    steps: PositiveCount = 25
    """For PPO and for GRPO."""
    kl_coef: Amount = 0.05
    eval_limit: PositiveCount = 200
    resume: bool = False


def main(options: Options) -> None:
    def stage(name: str) -> dict[str, Any]:
        rlhf.say(f"\n== {name} ==")
        shared = {key: getattr(options, key) for key in ("data", "seed", "eval_limit", "resume")}
        return shared | {"out": f"{options.out}/{name}"}

    # As many rejected replies as chosen ones: SFT teaches the style, and leaves the preference to RL.
    pairs = enumerate(rlhf.read_data(rlhf.DataConfig(data=options.data)))
    examples = [{"prompt": row["prompt"], "completion": row["rejected" if n % 2 else "chosen"]} for n, row in pairs]
    sft = rlhf.sft(rlhf.SFTConfig(**stage("sft"), model=options.model, batch_size=32), data=examples)
    reward = rlhf.reward(rlhf.RewardConfig(**stage("reward"), model=str(sft.path), batch_size=16, lr=3e-4))
    online: dict[str, Any] = {
        "model": sft.path,
        "reward": [str(reward.path)],
        "judge": [options.judge],
        "steps": options.steps,
        "kl_coef": options.kl_coef,
        "lr": 3e-4,
        "max_new_tokens": 20,
        "eval_temperature": 1.0,  # greedy distilgpt2 repeats itself
    }
    # The model continues a text, so a reply is not meant to end.
    ppo = rlhf.ppo(rlhf.PPOConfig(**stage("ppo"), **online, unfinished_penalty=0))
    grpo = rlhf.grpo(rlhf.GRPOConfig(**stage("grpo"), **online, prompts_per_step=8, group_size=4))

    rlhf.say(f"\nThe reward model agrees with {reward.summary['after']['accuracy']:.0%} of the held-out pairs.")
    for name, run in (("PPO", ppo), ("GRPO", grpo)):
        before, after = run.summary["before"], run.summary["after"]
        changes = (
            f"{key} {before[key]:.2f} → {after[key]:.2f}" for key in after if key.startswith(("reward", "judge", "kl"))
        )
        rlhf.say(f"{name}, held out: {', '.join(changes)}")
    rlhf.say(f"All four stages are in {rlhf.report(rlhf.ReportConfig(runs=(options.out,)))}")


if __name__ == "__main__":
    with rlhf.friendly_errors():
        main(rlhf.parse_flags(Options))

"""The Python functions behind the commands. An object given here takes the place of the config's name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from rlhf.config import DataConfig, GRPOConfig, ScoreConfig

# Each function imports what it needs when it is called, so that `import rlhf` does not wait for torch.
if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from classic.runtime.loop import Run
    from rlhf.data.sources import DataSource
    from rlhf.model.loading import ModelSource
    from rlhf.rewards.mix import RewardSource


def grpo(
    config: GRPOConfig,
    *,
    model: ModelSource | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    reward: RewardSource | Sequence[RewardSource] | None = None,
) -> Run:
    """Fine-tune with GRPO. A model object is copied, not changed; the trained one is in `run.model`."""
    from classic.runtime.loop import train
    from rlhf.algorithms.grpo import GRPO
    from rlhf.algorithms.online import OnlineJob
    from rlhf.learner import Cluster

    cluster = Cluster(config)

    def build() -> GRPO:
        return GRPO(config, OnlineJob.load(config, cluster, model, tokenizer, data, eval_data, reward))

    return train("rlhf grpo", config, build, cluster)


def read_data(config: DataConfig, *, data: DataSource | None = None) -> Iterator[dict[str, Any]]:
    """The rows as the trainers read them."""
    from rlhf.data.intake import read_examples

    return (example.as_row() for example in read_examples(config, None, data))


def score(
    config: ScoreConfig,
    *,
    data: DataSource | None = None,
    reward: RewardSource | Sequence[RewardSource] | None = None,
) -> Iterator[dict[str, float | None]]:
    """`{"reward": x}` for each row with a completion, or `{"chosen": x, "rejected": y}` for each pair."""
    from rlhf.data.intake import read_replies
    from rlhf.rewards.base import Reply
    from rlhf.rewards.mix import RewardMix

    rewards = RewardMix(config.reward if reward is None else reward)
    table = read_replies(config, data)
    rewards.check(table)
    examples = iter(table)
    while batch := list(islice(examples, 256)):
        scores = iter(rewards.score([Reply(each, text) for each in batch for text in each.replies]))
        for example in batch:
            names = ("chosen", "rejected") if len(example.replies) == 2 else ("reward",)
            yield {name: next(scores).total for name in names}

"""What a model is asked to do: answer prompts for a reward, or play episodes with tools or in an environment."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rlhf.config import OnlineConfig, SamplingConfig
from rlhf.data.example import Example, Kind
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.views import ROLLOUT, check_prompts_fit
from rlhf.model.network import Network
from rlhf.rewards.mix import reward_and_judge
from rlhf.rollout.collector import Collector
from rlhf.rollout.episodes.collector import EpisodeCollector
from rlhf.rollout.episodes.world import World


class Task:
    def __init__(self, config: SamplingConfig, inputs: Mapping[str, Any]) -> None:
        self.config, self.world = config, (world := World.of(config, inputs))
        self.rewards, self.judge = reward_and_judge(
            config, inputs, of_episodes=bool(world), with_return=bool(world and world.pays)
        )
        self.kind: Kind = "starts" if world and world.factories else "prompts"
        self.has_data = self.kind == "prompts" or bool(config.data) or "data" in inputs

    def check(self, rows: Iterable[ExampleTable], judged: ExampleTable) -> None:
        """Refuse rows that could not be played or scored."""
        self.rewards.check(self._checked(rows))
        if self.judge and judged:
            self.judge.check(self._checked([judged]))

    def _checked(self, tables: Iterable[ExampleTable]) -> Iterator[Example]:
        for example in (example for table in tables for example in table):
            # With a reply of the form that episodes have, a reward model can tell whether its template shows them.
            yield (
                replace(world.with_tools(example), replies=(world.sample_reply,)) if (world := self.world) else example
            )

    def rendered(
        self, chat_format: ChatFormat, context_length: int, *tables: ExampleTable
    ) -> tuple[ChatFormat, list[ExampleTable]]:
        """A chat format that shows the model all of each row, and the rows that it can render."""
        chat_format = self.world.chat_format(chat_format) if self.world else chat_format
        if self.world and self.world.is_stepped:  # The environment reads the rows, and writes the prompts.
            return chat_format, list(tables)
        chat_format, kept = cover(chat_format, ROLLOUT, *tables)
        if self.kind == "prompts":
            examples = (example for table in kept for example in table)
            check_prompts_fit(
                map(self.world.with_tools, examples) if self.world else examples, chat_format, context_length
            )
        return chat_format, kept

    def collector(self, network: Network, chat_format: ChatFormat, distributed: Distributed) -> Collector:
        parts = network, chat_format, self.rewards, self.judge, distributed, self.config.max_new_tokens
        if not self.world:
            return Collector(*parts)
        per_step = self.config.prompts_per_step * self.config.group_size if isinstance(self.config, OnlineConfig) else 0
        return EpisodeCollector(*parts, world=self.world, most_environments=max(per_step, 64))

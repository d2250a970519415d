"""From starts to scored episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.run.trainer import Rows
from rlhf.data.example import Example
from rlhf.rollout.collector import LEAST_ROOM_TO_FINISH, Collector
from rlhf.rollout.episodes.play import Player, Rules, play
from rlhf.rollout.episodes.world import World
from rlhf.rollout.sampling import Request, Sampler
from rlhf.types import Group, Trajectory


@dataclass(kw_only=True)
class EpisodeCollector(Collector):
    world: World

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rules = Rules.of(self.world, self.network, self.chat_format, self.max_new_tokens)

    def collect(
        self, examples: Sequence[Example], seeds: Sequence[tuple[int, ...]], group_size: int, temperature: float
    ) -> list[Group]:
        return self._play_and_score(self.rules, examples, seeds, group_size, temperature)

    def assess(self, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        pairs = zip(super().assess(trajectories), trajectories, strict=True)
        return [row | {"seed": [*each.episode.seed]} for row, each in pairs if each.episode]

    def assess_again(self, examples: Sequence[Example], rows: Rows, temperature: float, *, with_room: bool) -> Rows:
        """An environment's state is not kept, so the episodes are played again from their seeds."""
        room = max(self.max_new_tokens, LEAST_ROOM_TO_FINISH) * with_room
        rules, seeds = replace(self.rules, max_new_tokens=self.max_new_tokens + room), [(*row["seed"],) for row in rows]
        return self.assess([each for (each,) in self._play_and_score(rules, examples, seeds, 1, temperature)])

    def _play_and_score(
        self,
        rules: Rules,
        examples: Sequence[Example],
        seeds: Sequence[tuple[int, ...]],
        group_size: int,
        temperature: float,
    ) -> list[Group]:
        mine = [*zip(examples, seeds, strict=True)][self.distributed.rank :: self.distributed.size]

        def play_all(sampler: Sampler) -> list[Trajectory]:
            scenes = iter(self.world.begin([(each, start_of(seed)) for each, seed in mine for _ in range(group_size)]))
            players = [Player(rules, next(scenes), seed, member) for _, seed in mine for member in range(group_size)]
            groups = self._grouped(players, group_size)
            size = len(groups[0][1]) if groups else 1
            with sampler.open(size, temperature, rules.turn_format.stops, self.max_rows) as session:
                play(session, groups)
            return [player.trajectory() for player in players]

        with self.distributed.failing_together():
            trajectories = self.with_sampler(play_all, len(mine) * group_size)
        trajectories = self.score(trajectories, seeds[0])
        for each in trajectories:
            if each.episode:
                each.episode.environment = None
        groups = [trajectories[start : start + group_size] for start in range(0, len(trajectories), group_size)]
        return self.distributed.interleave(groups)

    def _grouped(self, players: list[Player], size: int) -> list[tuple[Request, list[Player]]]:
        """Groups that share a prompt. TRL lets the members of a group start differently, and then each goes alone."""
        groups = [players[start : start + size] for start in range(0, len(players), size)]
        unlike = next((group for group in groups if len({each.scene.first_observation for each in group}) > 1), None)
        if unlike and self.world.is_stepped:
            raise UserError(
                f"The environment starts differently each time with the seed {unlike[0].scene.seed}, so its episodes "
                "cannot be compared. Make `reset` take all of its random draws from `seed`."
            )
        return [(group[0].first_request(), group) for group in ([[each] for each in players] if unlike else groups)]


def start_of(seed: tuple[int, ...]) -> int:
    """The environment's seed. Those for training and for evaluation come from different tuples."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0]) >> 1

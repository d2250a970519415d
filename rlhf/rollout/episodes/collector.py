"""From starts to scored episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, count
from typing import Any, NamedTuple

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from classic.runtime.run.trainer import Rows
from rlhf.data.example import Example
from rlhf.rollout.collector import LEAST_ROOM_TO_FINISH, Collector
from rlhf.rollout.episodes.play import Player, Rules, play
from rlhf.rollout.episodes.world import World
from rlhf.rollout.sampling import Request, Sampler
from rlhf.types import Group, Trajectory


class _Start(NamedTuple):
    example: Example
    seed: tuple[int, ...]
    members: Sequence[int]


@dataclass(kw_only=True)
class EpisodeCollector(Collector):
    world: World
    most_environments: int
    """At a time, since each may hold a connection or a container."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rules = Rules.of(self.world, self.network, self.chat_format, self.max_new_tokens)

    def collect(
        self, examples: Sequence[Example], seeds: Sequence[tuple[int, ...]], group_size: int, temperature: float
    ) -> list[Group]:
        starts = [_Start(example, seed, range(group_size)) for example, seed in zip(examples, seeds, strict=True)]
        return self._play_in_parts(self.rules, starts, temperature)

    def assess(self, trajectories: Sequence[Trajectory]) -> list[dict[str, Any]]:
        pairs = zip(super().assess(trajectories), (each.episode for each in trajectories), strict=True)
        return [row | {"seed": [*episode.seed], "member": episode.member} for row, episode in pairs if episode]

    def assess_again(self, examples: Sequence[Example], rows: Rows, temperature: float, *, with_room: bool) -> Rows:
        """An environment's state is not kept, so the episodes are played again from their seeds."""
        rules = replace(self.rules, room=max(self.max_new_tokens, LEAST_ROOM_TO_FINISH) * with_room)
        starts = [_Start(each, (*row["seed"],), [row["member"]]) for each, row in zip(examples, rows, strict=True)]
        return self.assess([each for (each,) in self._play_in_parts(rules, starts, temperature)])

    def _play_in_parts(self, rules: Rules, starts: Sequence[_Start], temperature: float) -> list[Group]:
        size = max(1, self.most_environments // len(starts[0].members)) if self.world.factories else len(starts)
        return [group for part in batched(starts, size) for group in self._play_and_score(rules, part, temperature)]

    def _play_and_score(self, rules: Rules, starts: Sequence[_Start], temperature: float) -> list[Group]:
        mine, group_size = starts[self.distributed.rank :: self.distributed.size], len(starts[0].members)
        episodes, attempts = [(start, member) for start in mine for member in start.members], count()

        def play_all(sampler: Sampler) -> list[Trajectory]:
            if next(attempts):
                say("The episodes start again, and so their tool calls are made again.", from_any_process=True)
            scenes = self.world.begin([(start.example, start_of(start.seed)) for start, _ in episodes])
            pairs = zip(scenes, episodes, strict=True)
            players = [Player(rules, scene, start.seed, member) for scene, (start, member) in pairs]
            groups = self._grouped(players, group_size)
            size = len(groups[0][1]) if groups else 1
            with sampler.open(size, temperature, rules.turn_format.stops, self.max_rows) as session:
                play(session, groups)
            return [player.trajectory() for player in players]

        with self.distributed.failing_together():
            trajectories = self.with_sampler(play_all, len(episodes))
        trajectories = self.score(trajectories, starts[0].seed)
        for each in trajectories:
            if each.episode:
                each.episode.environment = None
        return self.distributed.interleave([list(group) for group in batched(trajectories, group_size)])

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

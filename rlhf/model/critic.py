"""PPO's critic: a value for the text before each token. It shares the policy's trunk, or has its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from rlhf.distributed.processes import Distributed
from rlhf.model.network import Network
from rlhf.model.scorer import Scorer
from rlhf.model.sharding import shard_head
from rlhf.types import Continuation


class SharedCritic:
    """A linear head on the policy's last hidden states, so that one pass gives log-probs and values."""

    def __init__(self, policy: Network, distributed: Distributed) -> None:
        self.policy = policy
        self.trained = nn.utils.skip_init(nn.Linear, policy.head.projection.in_features, 1, device=policy.device)
        for weight in self.trained.parameters():
            nn.init.zeros_(weight)
        if distributed.shards:
            shard_head(self.trained, distributed.mesh)

    def values(self, continuations: Sequence[Continuation]) -> Tensor:
        return self.trained(self.policy.states(continuations).float()).squeeze(1)

    def logprobs_and_values(self, continuations: Sequence[Continuation], temperature: float) -> tuple[Tensor, Tensor]:
        states = self.policy.states(continuations)
        return self.policy.logprobs(continuations, temperature, states), self.trained(states.float()).squeeze(1)


@dataclass
class SeparateCritic:
    scorer: Scorer

    @property
    def trained(self) -> Network:
        return self.scorer.network

    def values(self, continuations: Sequence[Continuation]) -> Tensor:
        return self.scorer.values(continuations)

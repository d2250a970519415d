"""Double DQN (van Hasselt et al. 2016): the online network picks a′, and the target network values it."""

from torch import Tensor

from classic.algorithms.dqn import DQN


class DoubleDQN(DQN):
    def next_values(self, next_observations: Tensor) -> Tensor:
        best = self.online(next_observations).argmax(1, keepdim=True)
        return self.target(next_observations).gather(1, best).squeeze(1)

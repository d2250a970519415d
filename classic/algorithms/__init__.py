"""One short file an algorithm. Each says how to act and how to learn; `classic.loops` does the rest."""

from typing import Any

from classic.algorithms import (
    a2c,
    actor_critic,
    ddpg,
    ddqn,
    dqn,
    grpo,
    ppo,
    ppo_penalty,
    q_learning,
    reinforce,
    sac,
    sarsa,
    svg,
    td,
    td3,
    trpo,
)
from classic.algorithms.base import Algorithm

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {
    "td": td.TD,
    "sarsa": sarsa.Sarsa,
    "q-learning": q_learning.QLearning,
    "dqn": dqn.DQN,
    "ddqn": ddqn.DoubleDQN,
    "reinforce": reinforce.Reinforce,
    "actor-critic": actor_critic.ActorCritic,
    "a2c": a2c.A2C,
    "trpo": trpo.TRPO,
    "ppo": ppo.PPO,
    "ppo-penalty": ppo_penalty.PPOPenalty,
    "grpo": grpo.GRPO,
    "ddpg": ddpg.DDPG,
    "td3": td3.TD3,
    "svg": svg.SVG,
    "sac": sac.SAC,
}

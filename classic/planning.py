"""Exact values by dynamic programming, for environments that publish their transitions as `P`."""

from typing import Any

import numpy as np


def exact_action_values(env: Any, gamma: float, epsilon: float) -> np.ndarray:
    """Q of the best ε-greedy policy, by value iteration. → [states, actions].

    ε = 0 is what Q-learning learns, the exploring ε what SARSA learns, and ε = 1 the uniform policy.
    """
    table = env.unwrapped.P
    rewards = np.zeros((len(table), len(table[0])))
    transitions = np.zeros((*rewards.shape, len(table)))
    for state, action in np.ndindex(rewards.shape):
        for chance, following, reward, terminated in table[state][action]:
            rewards[state, action] += chance * reward
            transitions[state, action, following] += chance * (not terminated)

    values, change = np.zeros_like(rewards), np.inf
    while change > 1e-9:
        backed_up = rewards + gamma * transitions @ ((1 - epsilon) * values.max(1) + epsilon * values.mean(1))
        values, change = backed_up, np.abs(backed_up - values).max()
    return values

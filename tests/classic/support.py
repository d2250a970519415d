import gymnasium
import numpy as np
from gymnasium import spaces

import classic
from classic.envs.task import Task
from classic.trainer import ClassicTrainer


class Counter(gymnasium.Env):
    """Counts 0 to 3 and stops. It keeps the actions that it is given."""

    observation_space = spaces.Box(0, 3, (1,))

    def __init__(self, action_space=None, terminates=True, log=None):
        self.action_space = action_space or spaces.Discrete(2)
        self.terminates, self.log = terminates, [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.log.append(action)
        self.count += 1
        done = self.count == 3
        return np.float32([self.count]), 1.0, done and self.terminates, done and not self.terminates, {}


class Corridor(gymnasium.Env):
    """Two steps. The first action should match a cue, but is paid for only after the second."""

    observation_space = spaces.Discrete(4)

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-2, 6, (1,)) if continuous else spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.state >= 2:
            return self.state, float(self.state == 3), True, False, {}
        side = action[0] > 2 if np.ndim(action) else action == 0
        self.state = 3 if side == self.state else 2
        return self.state, 0.0, False, False, {}


def trainer_for(algorithm, env="CartPole-v1", **settings):
    return ClassicTrainer(classic.configure(algorithm, **settings), Task(env))


def train(algorithm, env="CartPole-v1", **settings):
    named = isinstance(env, str)
    return classic.train(classic.configure(algorithm, env if named else "", **settings), env=None if named else env)

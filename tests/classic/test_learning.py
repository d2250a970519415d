"""A quick check that each algorithm and variant learns. The long ones are `classic validate`."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import classic
from classic.config import CONFIGS
from classic.planning import exact_action_values
from classic.validation import CHECKS, value_error
from tests.classic.support import Corridor, train, trainer_for

ROLLOUT = {"num_envs": 4, "horizon": 16, "steps": 1500}
DQN = {"warm_up": 100, "sync_every": 16, "steps": 1500, "hidden": (32,), "lr": 1e-2}
CONTROL = {"hidden": (64, 64), "warm_up": 200, "steps": 600, "batch_size": 32, "tau": 0.1, "lr": 2e-3}
ONE_STEP = [{"approximator": kind, "steps": 800} for kind in ("table", "linear", "network")]
ACTOR_CRITIC = {"steps": 800, "lr": 2e-3}
DISCRETE = [
    *((name, settings) for name in ("sarsa", "q-learning") for settings in ONE_STEP),
    ("q-learning", {"double": True, "steps": 800}),
    ("dqn", DQN),
    ("dqn", DQN | {"replay_size": 0}),
    ("dqn", DQN | {"normalise_observations": False, "normalise_rewards": True}),
    ("ddqn", DQN),
    *(("reinforce", {"baseline": each, "steps": 800}) for each in ("none", "learned")),
    ("reinforce", {"baseline": "constant", "baseline_value": 0.5, "return_to_go": False, "steps": 800}),
    ("reinforce", {"discount_weight": True, "steps": 800}),
    ("a2c", ROLLOUT | {"gae_lambda": 1}),
    ("grpo", {"return_to_go": True, "steps": 800}),
    ("grpo", {"divide_by_std": False, "loss_average": "constant", "steps": 800}),
    ("grpo", {"loss_average": "sequence", "steps": 800}),
]
EITHER = [
    ("reinforce", {"steps": 800}),
    ("actor-critic", ACTOR_CRITIC),
    ("actor-critic", {"critic": "q", "steps": 1500}),
    *((name, ROLLOUT) for name in ("a2c", "trpo", "ppo", "ppo-penalty")),
    ("grpo", {"steps": 800}),
]
CONTINUOUS = [(name, CONTROL) for name in ("ddpg", "td3", "svg", "sac")]
CASES = [(*case, False) for case in DISCRETE + EITHER] + [(*case, True) for case in CONTINUOUS + EITHER]


@pytest.mark.parametrize(("algorithm", "settings", "continuous"), CASES)
def test_learns_from_a_delayed_reward_and_reloads(algorithm, settings, continuous):
    env = functools.partial(Corridor, continuous)
    runs = [train(algorithm, env, seed=seed, eval_every=0, **settings) for seed in (0, 1)]
    assert [run.summary["after"]["return"] for run in runs] == [1, 1]
    assert classic.evaluate(classic.EvalConfig(run=runs[0].path), env=env)["return"] == 1


def test_every_algorithm_has_a_quick_check_and_a_long_one():
    assert {case[0] for case in CASES} | {"td"} == {check.algorithm for check in CHECKS} == set(CONFIGS)


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 30_000), ("grpo", 60_000)])
def test_cartpole_is_solved(algorithm, steps):
    assert train(algorithm, steps=steps).summary["after"]["return"] >= 475


def test_dynamic_programming_finds_the_known_cost_of_the_cliff():
    assert exact_action_values(gymnasium.make("CliffWalking-v1"), 1.0, 0.0)[36].max() == -13


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("td", {}), ("td", {"approximator": "network"}), ("sarsa", {"final_epsilon": 0.5}), ("q-learning", {})],
)
def test_values_match_dynamic_programming(algorithm, settings):
    lake = '{"desc": ["SF", "HG"]}'
    config = classic.configure(
        algorithm, "FrozenLake-v1", env_kwargs=lake, gamma=0.9, steps=20_000, num_envs=4, **settings
    )
    run = classic.train(config)
    assert value_error(run.path, config) < 0.05


def test_td_evaluates_another_runs_policy():
    lake = {"env": "FrozenLake-v1", "env_kwargs": '{"desc": ["SFG"], "is_slippery": false}', "gamma": 0.9}
    given = train("q-learning", steps=500, **lake)
    run = train("td", policy=given.path, steps=500, **lake)
    values = classic.load(run.path, name="values").outputs(np.eye(3, dtype=np.float32))
    assert values[:2, 0].tolist() == pytest.approx([0.9, 1], abs=1e-3)


@pytest.mark.parametrize("algorithm", ["td", "sarsa", "q-learning"])
def test_linear_on_one_hot_features_equals_the_table_step_for_step(algorithm):
    loops = [trainer_for(algorithm, "CliffWalking-v1", approximator=kind).loop for kind in ("table", "linear")]
    for _ in range(200):
        for loop in loops:
            loop.advance()
        assert_close(*(loop.algorithm.state_dict()["parts"] for loop in loops))
    assert any(each.any() for each in loops[0].algorithm.policy.parameters()) or algorithm == "td"


class Casino(gymnasium.Env):
    """Every way on from the door leads to 8 bets, each worth −0.1 on average (Sutton and Barto, 6.7)."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside = False
        return 0, {}

    def step(self, action):
        was_inside, self.inside = self.inside, True
        return 1, self.np_random.normal(-0.1) if was_inside else 0.0, was_inside, False, {}


def test_q_learning_overestimates_and_the_double_estimator_does_not():
    def value_of_the_door(double, seed):
        settings = {"gamma": 1, "final_epsilon": 1, "anneal_lr": False, "lr": 0.2, "num_envs": 1}
        loop = trainer_for("q-learning", Casino, double=double, seed=seed, **settings).loop
        for _ in range(1000):
            loop.advance()
        return loop.algorithm.first.forward(torch.tensor([[1.0, 0]])).mean().item()

    single, double = (np.mean([value_of_the_door(double, seed) for seed in range(10)]) for double in (False, True))
    assert single > 0.2
    assert double == pytest.approx(-0.1, abs=0.15)


def test_sarsa_takes_the_action_that_its_target_used():
    loop = trainer_for("sarsa", "CliffWalking-v1", num_envs=1).loop
    step, taken = loop.envs.step, []
    loop.envs.step = lambda act: taken.append(step(act)) or taken[-1]
    promised = []
    for _ in range(50):
        loop.advance()
        promised.append(loop.algorithm.next_actions.promised[1].item())
    assert [each.actions.item() for each in taken[1:]] == promised[:-1]

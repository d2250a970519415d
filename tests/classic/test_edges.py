"""Episode ends, action bounds, statistics and schedules: where RL code goes wrong in silence."""

import functools
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import classic
from classic.actors import SquashedActor
from classic.algorithms.shared import epsilon_greedy, with_advantages
from classic.algorithms.trpo import conjugate_gradient
from classic.batch import Batch
from classic.critics import Critics
from classic.distributions import Categorical, Gaussian, squashed_gaussian
from classic.envs.spaces import Actions, Observations
from classic.envs.task import Task
from classic.envs.vector import Envs
from classic.evaluation import play
from classic.networks import MLP, flat_gradient, frozen_copy
from classic.normalisers import Normaliser
from classic.optimiser import Adam
from classic.trainer import tuned_for_small_networks
from tests.classic.support import Counter, train, trainer_for

CPU = torch.device("cpu")


@pytest.mark.parametrize("terminates", [False, True])
def test_the_jump_back_to_the_start_is_never_stored(terminates):
    trainer = trainer_for("dqn", functools.partial(Counter, terminates=terminates), steps=96, num_envs=2)
    trainer.train_step()
    stored = trainer.loop.replay.everything()
    assert torch.equal(stored.next_observations, stored.observations + 1)
    assert torch.equal(stored.terminated, (stored.next_observations[:, 0] == 3) & terminates)


def test_a_native_vector_environments_reset_step_is_no_transition():
    trainer = trainer_for("dqn", steps=1000)
    assert trainer.loop.envs._native
    trainer.train_step()
    stored = trainer.loop.replay.everything()
    assert stored.terminated.sum() > 20
    assert (stored.rewards == 1).all()
    position, velocity = stored.observations[:, :2].T
    assert_close(stored.next_observations[:, 0], position + 0.02 * velocity)


@pytest.mark.parametrize(("terminates", "target"), [(False, 10), (True, 1)])
def test_a_rollouts_target_at_a_time_limit_and_at_termination(terminates, target):
    envs = Envs(Task(functools.partial(Counter, terminates=terminates)), 1)
    envs.reset([0])
    rollout = Batch.of([envs.step(lambda _: np.zeros(1, int)) for _ in range(5)], CPU)
    targets = with_advantages(rollout, lambda count: count * 10 / 3, classic.configure("ppo", gamma=0.9))[3]
    assert targets[2].item() == pytest.approx(target)


def test_actions_are_scaled_to_their_bounds():
    actions = Actions(spaces.Box(np.float32([-2, -np.inf]), np.float32([6, np.inf])))
    assert actions.for_env(np.float32([[0, 0], [-1, 7], [3, -7]])).tolist() == [[2, 0], [-2, 7], [6, -7]]


def test_noise_scales_with_the_bounds_and_differs_by_row():
    algorithm = trainer_for("ddpg", functools.partial(Counter, spaces.Box(-2, 6, (1,))), noise=0.1).algorithm
    with torch.no_grad():
        actions = algorithm.task.actions.for_env(algorithm.act(np.zeros((2000, 1), np.float32)))
    assert actions.std() == pytest.approx(0.4, rel=0.1)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sarsa", "td", "grpo"])
def test_a_discrete_space_may_start_anywhere(algorithm):
    log = []
    train(algorithm, functools.partial(Counter, spaces.Discrete(3, start=-1), log=log), steps=100)
    assert set(log) == {-1, 0, 1}


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(3)])
def test_several_discrete_actions_are_combined(space):
    actions = Actions(space)
    every = actions.for_env(np.arange(actions.size))
    assert all(map(space.contains, every))
    assert len(np.unique(every, axis=0)) == actions.size


def test_dict_and_tuple_observations():
    space = spaces.Dict(at=spaces.Box(0, 1, (1, 2)), held=spaces.Tuple([spaces.Discrete(2, start=5)]))
    assert Observations(space).features({"at": np.float32([[0.5, 1]]), "held": (6,)}).tolist() == [
        0.5,
        1,
        0,
        1,
    ]
    table = Observations(spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=1)]), one_state_a_feature=True)
    assert [table.features((a, b)).argmax() for a in (0, 1) for b in (1, 2, 3)] == list(range(6))


@pytest.mark.parametrize("algorithm", ["q-learning", "ppo"])
def test_blackjack_trains_and_reloads(algorithm):
    run = train(algorithm, "Blackjack-v1", steps=300)
    assert classic.load(run.path)((14, 10, 0)) in (0, 1)


def test_observation_statistics_are_saved_and_frozen_in_evaluation():
    run = train("ppo", steps=3000, normalise_observations=True, eval_every=0)
    policy = classic.load(run.path)
    before = frozen_copy(policy.normaliser).state_dict()
    assert before["count"] == run.summary["steps"]
    play(policy, Envs(policy.task, 2), 3, 0)
    assert_close(policy.normaliser.state_dict(), before, atol=0, rtol=0)
    assert classic.evaluate(classic.EvalConfig(run=run.path))["return"] == run.summary["after"]["return"]


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6))
def test_running_statistics_equal_those_of_all_the_data(sizes):
    values = torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0)) * 3 + 5
    normaliser = Normaliser(2)
    for part in values.split(sizes):
        normaliser.observe(part)
    assert_close((normaliser.variance, normaliser.mean), torch.var_mean(values, 0, correction=0), atol=1e-4, rtol=1e-4)


def test_the_squashed_log_prob_stays_exact_where_tanh_rounds_to_one():
    _, logprob = squashed_gaussian(torch.tensor([[10.0]]), torch.zeros(1, 1), torch.zeros(1, 1))
    assert logprob.item() == pytest.approx(17.695, abs=1e-3)


def test_distributions_equal_torchs():
    torch.manual_seed(0)
    first, second, spreads = torch.randn(5, 3), torch.randn(5, 3), torch.randn(2, 3)
    known = torch.distributions

    def normal(mean, log_std):
        return known.Independent(known.Normal(mean, log_std.exp()), 1)

    for ours, theirs in (
        (
            [Categorical(first), Categorical(second)],
            [known.Categorical(logits=each) for each in (first, second)],
        ),
        (
            [Gaussian(first, spreads[0]), Gaussian(second, spreads[1])],
            [normal(first, spreads[0]), normal(second, spreads[1])],
        ),
    ):
        actions = theirs[0].sample()
        assert_close(ours[0].log_prob(actions), theirs[0].log_prob(actions))
        assert_close(ours[0].entropy(), theirs[0].entropy())
        assert_close(ours[0].kl(ours[1]), known.kl_divergence(*theirs))


def test_sampling_has_the_right_frequencies():
    chances, random = np.tile([0.1, 0.2, 0.7], (20_000, 1)), np.random.default_rng(0)
    sampled = trainer_for("ppo").algorithm.actor.explore(np.log(chances), random)
    assert np.bincount(sampled) / 20_000 == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert np.bincount(epsilon_greedy(chances, 0.3, random)) / 20_000 == pytest.approx([0.1, 0.1, 0.8], abs=0.01)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_continuous_actions_are_drawn_from_the_distribution_that_is_trained(name):
    algorithm, features = trainer_for(name, "Pendulum-v1").algorithm, np.ones((20_000, 3), np.float32)
    inputs, actions = torch.from_numpy(features), algorithm.act(features)
    if name == "ppo":
        expected = algorithm.actor(inputs).mean.mean(), algorithm.actor(inputs).std
    else:
        expected = torch.std_mean(algorithm.actor.sample(inputs, algorithm.generator).actions)[::-1]
    assert [actions.mean(), actions.std()] == pytest.approx([each.item() for each in expected], abs=0.02)


def test_adam_equals_torchs():
    ours, inputs = MLP([3, 8, 1], "tanh"), torch.randn(9, 3)
    theirs = frozen_copy(ours).requires_grad_(True)
    flat, stock = Adam(ours, max_grad_norm=0.1), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(5):
        norm = flat.minimise(ours(inputs).square().sum(), 0.01)
        stock.zero_grad()
        theirs(inputs).square().sum().backward()
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item(), rel=1e-4)
        stock.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("num_envs", [1, 2, 4])
def test_training_every_4_steps_and_syncing_every_10(num_envs):
    trainer = trainer_for("dqn", Counter, steps=100, num_envs=num_envs, warm_up=0, train_every=4, sync_every=10)
    syncs = []
    trainer.algorithm.sync_target = lambda: syncs.append(trainer.loop.step)
    trainer.train_step()
    assert (len(syncs), trainer.algorithm.updates) == (10, 25)


def test_double_dqn_values_the_online_networks_choice():
    for name, expected in (("dqn", 5), ("ddqn", 3)):
        algorithm = trainer_for(name).algorithm
        algorithm.online, algorithm.target = (
            (lambda _: torch.tensor([[1.0, 2]])),
            (lambda _: torch.tensor([[5.0, 3]])),
        )
        assert algorithm.next_values(None).item() == expected


def test_td3_moves_its_actor_every_second_update():
    loop, moved = trainer_for("td3", "Pendulum-v1", warm_up=0).loop, []
    for _ in range(4):
        before = loop.algorithm.optimiser.flat.clone()
        loop.advance()
        moved.append(not torch.equal(before, loop.algorithm.optimiser.flat))
    assert moved == [False, True, False, True]


def test_a_grpo_group_shares_its_start_and_groups_differ():
    loop = trainer_for("grpo", group_size=3, num_envs=2).loop
    loop.envs.reset(loop.new_seeds())
    assert np.unique(loop.envs.observations, axis=0, return_inverse=True)[1].tolist() in (
        [0] * 3 + [1] * 3,
        [1] * 3 + [0] * 3,
    )


def test_conjugate_gradient_solves_a_small_system():
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    assert_close(conjugate_gradient(matrix.__matmul__, torch.tensor([1.0, 2]), 5), torch.tensor([1, 7]) / 11)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("search_fails", [False, True])
def test_a_trpo_step_is_within_the_limit_or_is_not_taken(env, search_fails, monkeypatch):
    if search_fails:  # it is sent uphill
        monkeypatch.setattr("classic.algorithms.trpo.conjugate_gradient", lambda _, target, __: -target)
    algorithm = trainer_for("trpo", env, max_kl=0.01).algorithm
    torch.manual_seed(0)
    observations, old = torch.randn(200, algorithm.task.observations.size), frozen_copy(algorithm.actor)
    actions = torch.from_numpy(algorithm.act(observations.numpy()))
    algorithm.improve_actor(observations, actions, actions.view(200) * observations[:, 0])
    if search_fails:
        assert_close(algorithm.actor.state_dict(), old.state_dict(), atol=0, rtol=0)
    else:
        assert 0.002 < old(observations).kl(algorithm.actor(observations)).mean() <= 0.01


def test_an_environment_with_no_time_limit_still_ends(capsys):
    assert train("q-learning", "CliffWalking-v1", steps=1, eval_episodes=1).summary["before"]["return"] == -1000
    assert "no time limit" in capsys.readouterr().err


def test_a_factorys_own_time_limit_is_kept():
    assert Task(lambda: gymnasium.wrappers.TimeLimit(Counter(), 5000)).time_limit == 5000


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("width", [8, 256])
def test_the_mlp_has_autograds_gradients_and_fisher_products(activation, width):
    torch.manual_seed(0)
    ours, inputs = MLP([5, width, width, 3], activation), torch.randn(80, 5, requires_grad=True)
    weights, function = list(ours.parameters()), getattr(torch, activation)
    vector = torch.randn(sum(each.numel() for each in weights)) / width

    def derivatives(network):
        gradients = torch.autograd.grad(network(inputs).sin().mean(), [inputs, *weights])
        kl = Categorical(network(inputs).detach()).kl(Categorical(network(inputs))).mean()
        return gradients, flat_gradient(flat_gradient(kl, weights, create_graph=True) @ vector, weights)

    def plain(values):
        parts = ours.vector.split([5 * width, width, width * width, width, width * 3, 3])
        values = function(values @ parts[0].view(5, -1) + parts[1])
        return function(values @ parts[2].view(width, -1) + parts[3]) @ parts[4].view(width, -1) + parts[5]

    assert_close(derivatives(ours), derivatives(plain))
    assert_close(ours.infer(inputs[:2].numpy(force=True)), plain(inputs[:2]).numpy(force=True))


def test_the_squashed_actors_gradient_equals_autograds_even_where_the_spread_is_clamped():
    torch.manual_seed(0)
    actor, observations, slopes = SquashedActor(Task("Pendulum-v1"), [16]), torch.randn(60, 3), torch.randn(40, 3)
    actor.body = MLP([3, 16, 6], "relu")
    actor.body.layers[-1].bias[3:] = torch.tensor([-20.0, -1, 2])
    draw = actor.sample(observations, torch.Generator().manual_seed(0))
    assert all(0 < (draw.log_std[:40] == bound).sum() < 40 for bound in (-20, 2))

    mean, log_std = actor.body(observations[:40]).double().chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp())
    unsquashed = normal.mean + normal.stddev * draw.noise[:40]
    log_slope = torch.distributions.TanhTransform().log_abs_det_jacobian(unsquashed, unsquashed.tanh())
    logprobs = (normal.log_prob(unsquashed) - log_slope).sum(1)
    loss = (0.3 * logprobs - (slopes * unsquashed.tanh()).sum(1)).mean()
    assert_close(draw.logprobs[:40], logprobs.float(), atol=1e-4, rtol=1e-5)
    assert_close(actor.gradient(draw, slopes, 0.3), flat_gradient(loss, [actor.body.vector]))


def test_twin_critics_give_the_lower_value_and_its_slope():
    torch.manual_seed(0)
    task = SimpleNamespace(observations=SimpleNamespace(size=4), actions=SimpleNamespace(size=3))
    critics, observations = Critics(2, task, [16, 16], torch.device("cpu"), None), 10 * torch.randn(50, 4)
    actions = torch.randn(50, 3, requires_grad=True)
    lowest, which = torch.cat([each(torch.cat([observations, actions], 1)) for each in critics.trained], 1).min(1)
    assert which.unique().tolist() == [0, 1]
    expected = lowest, *torch.autograd.grad(lowest.sum(), actions)
    assert_close(critics.values_and_slopes(observations, actions.detach()), expected)


@pytest.mark.parametrize(("features", "batch_size", "threads"), [(4, 64, 1), (4, 128, 3), (5000, 64, 3)])
def test_threads_are_used_where_some_layers_product_is_large(features, batch_size, threads, monkeypatch):
    chosen = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    task = SimpleNamespace(observations=SimpleNamespace(size=features), actions=SimpleNamespace(size=2))
    with tuned_for_small_networks(
        classic.configure("dqn", "CartPole-v1", hidden=(256, 256), batch_size=batch_size), task
    ):
        assert chosen == [threads]


def test_a_factory_that_hands_out_one_object_is_refused():
    env = Counter()
    with pytest.raises(classic.UserError, match="a new one each time"):
        Task(lambda: env)


def test_a_run_from_a_factory_is_not_reloaded_on_the_id_that_chose_its_preset():
    run = classic.train(classic.configure("ppo", "CartPole-v1", steps=10), env=lambda: gymnasium.make("CartPole-v1"))
    with pytest.raises(classic.UserError, match="from a factory"):
        classic.load(run.path)


def test_an_environment_with_old_habits():
    class Old(Counter):
        def reset(self, *, seed=None, options=None):
            np.random.RandomState(seed)  # refuses 2³² and more
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.array([reward]), *rest

    assert train("a2c", Old, steps=10, seed=2**32 - 1).summary["after"]["return"] == 3


@pytest.mark.parametrize("kind", ["table", "linear"])
def test_a_large_step_is_taken_in_full_and_shared_rows_do_not_overshoot(kind):
    values = trainer_for("td", "FrozenLake-v1", approximator=kind).algorithm.values
    states = torch.eye(16)[[0, 0, 0, 1]]
    values.fit(states, torch.zeros(4, dtype=torch.long), torch.tensor([1.0, 2, 3, 5]), lr=1.0)
    assert values.forward(states)[:, 0].tolist() == pytest.approx([2, 2, 2, 5])


def test_an_action_with_one_bound_starts_inside_it():
    assert Actions(spaces.Box(5, np.inf, (1,))).for_env(np.float32([[0], [-9], [9]])).tolist() == [[6], [5], [15]]

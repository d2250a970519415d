"""One update from the same weights, on the same batch, must end where Stable-Baselines3's does."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.testing import assert_close

from classic.batch import Batch
from classic.envs.task import Task
from classic.envs.vector import Envs
from classic.normalisers import RewardScaler
from tests.classic.support import trainer_for

PLAIN = {
    "anneal_lr": False,
    "normalise_observations": False,
    "normalise_rewards": False,
    "gamma": 0.9,
    "lr": 3e-3,
}


def weights(*modules):
    return [weight for module in modules for weight in module.parameters()]


def views(*networks):
    """Our MLPs' weights, in the order and the shapes of torch's own layers."""
    return [part for network in networks for layer in network.layers for part in (layer.transposed, layer.bias)]


@torch.no_grad()
def copy_into(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        mine.copy_(other)


def momentum(optimizer):
    """Adam's step hides a gradient's scale, but this shows it."""
    return torch.nn.utils.get_total_norm([state["exp_avg"] for state in optimizer.state.values()]).item()


def rollout_of(env, steps, act):
    envs = Envs(Task(env), 2, own_seeds=True)
    envs.reset([0, 1])
    with torch.no_grad():
        return Batch.of([envs.step(act) for _ in range(steps)], torch.device("cpu"))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_ppo(env):
    shared = {"batch_size": 128, "gae_lambda": 0.8}
    ours = trainer_for("ppo", env, epochs=10, entropy_coef=0.01, clip=0.05, **PLAIN, **shared).algorithm
    options = {"n_steps": 64, "n_epochs": 10, "ent_coef": 0.01, "clip_range": 0.05, "gamma": 0.9, "seed": 0}
    theirs = sb3.PPO("MlpPolicy", make_vec_env(env, 2), 3e-3, **options, **shared)
    theirs.set_logger(Logger(None, []))
    policy, buffer = theirs.policy, theirs.rollout_buffer
    networks = (
        policy.mlp_extractor.policy_net,
        policy.action_net,
        policy.mlp_extractor.value_net,
        policy.value_net,
    )
    their_weights = ([policy.log_std] if env == "Pendulum-v1" else []) + weights(*networks)
    our_weights = ([ours.actor.log_std] if env == "Pendulum-v1" else []) + views(ours.actor.body, ours.critic)
    copy_into(our_weights, their_weights)

    rollout = rollout_of(env, 64, ours.act)
    starts = np.ones(2)
    with torch.no_grad():
        for observations, actions, rewards, _, _, ended, _ in zip(*rollout, strict=True):
            values, logprobs, _ = policy.evaluate_actions(observations, actions)
            buffer.add(observations.numpy(), actions.numpy(), rewards.numpy(), starts, values, logprobs)
            starts = ended.numpy()
        buffer.compute_returns_and_advantage(policy.predict_values(rollout.next_observations[-1]), starts)
    theirs.train()
    ours.update(rollout)

    assert theirs.logger.name_to_value["train/clip_fraction"] > 0
    assert_close(our_weights, their_weights, atol=2e-5, rtol=0)


def replayed_to_both(env, ours, theirs, monkeypatch, reward_scale=1):
    batch = Batch(*(each.flatten(0, 1) for each in rollout_of(env, 32, ours.act)))
    batch = batch._replace(terminated=torch.arange(64) % 5 == 0, rewards=reward_scale * batch.rewards)
    samples = sb3.common.type_aliases.ReplayBufferSamples(
        batch.observations,
        batch.actions.view(64, -1),
        batch.next_observations,
        batch.terminated.float()[:, None],
        batch.rewards[:, None],
    )
    monkeypatch.setattr(theirs.replay_buffer, "sample", lambda *_, **__: samples)
    theirs.set_logger(Logger(None, []))
    return batch


def train_both(ours, theirs, batch, steps):
    """With the same noise."""
    torch.manual_seed(1)
    theirs.train(gradient_steps=steps)
    ours.generator.manual_seed(1)
    for _ in range(steps):
        ours.update(batch)
        ours.updates += 1


@pytest.mark.parametrize("width", [32, 256])
def test_dqn(width, monkeypatch):
    ours = trainer_for("dqn", hidden=(width, width), **PLAIN | {"lr": 3e-4}).algorithm
    options = {"gamma": 0.9, "policy_kwargs": {"net_arch": [width, width]}, "seed": 0}
    theirs = sb3.DQN("MlpPolicy", "CartPole-v1", 3e-4, buffer_size=1, **options)
    our_weights, their_weights = views(ours.online, ours.target), weights(theirs.q_net, theirs.q_net_target)
    copy_into(our_weights, their_weights)
    # Their Huber loss is our squared one while errors are below 1.
    batch = replayed_to_both("CartPole-v1", ours, theirs, monkeypatch, reward_scale=0.3)

    for _ in range(3):
        theirs.train(gradient_steps=1)
        loss = ours.update(batch)["loss"].mean()
        assert loss == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-4)
    assert_close(our_weights, their_weights, atol=2e-5, rtol=0)
    assert ours.optimiser.mean.norm().item() == pytest.approx(momentum(theirs.policy.optimizer), rel=1e-3)


@pytest.mark.parametrize("name", ["ddpg", "td3"])
def test_deterministic_actors(name, monkeypatch):
    ours = trainer_for(name, "Pendulum-v1", tau=0.1, hidden=(32, 32), **PLAIN).algorithm
    options = {"tau": 0.1, "gamma": 0.9, "policy_kwargs": {"net_arch": [32, 32]}, "seed": 0}
    theirs = getattr(sb3, name.upper())("MlpPolicy", "Pendulum-v1", 3e-3, buffer_size=1, **options)
    our_weights = views(ours.actor, ours.target_actor, *ours.critics.trained, *ours.critics.targets)
    their_weights = weights(theirs.actor, theirs.actor_target, theirs.critic, theirs.critic_target)
    copy_into(our_weights, their_weights)
    batch = replayed_to_both("Pendulum-v1", ours, theirs, monkeypatch)

    train_both(ours, theirs, batch, steps=4)
    # Their critics' loss lacks our ½, which Adam's ε keeps from cancelling exactly.
    assert_close(our_weights, their_weights, atol=5e-5, rtol=0)
    assert ours.optimiser.mean.norm().item() == pytest.approx(momentum(theirs.actor.optimizer), rel=1e-3)
    assert 2 * ours.critics.optimiser.mean.norm().item() == pytest.approx(momentum(theirs.critic.optimizer), rel=1e-3)


def test_sac(monkeypatch):
    ours = trainer_for("sac", "Pendulum-v1", initial_alpha=0.5, tau=0.1, hidden=(32, 32), **PLAIN).algorithm
    options = {
        "tau": 0.1,
        "gamma": 0.9,
        "ent_coef": "auto_0.5",
        "policy_kwargs": {"net_arch": [32, 32]},
        "seed": 0,
    }
    theirs = sb3.SAC("MlpPolicy", "Pendulum-v1", 3e-3, buffer_size=1, **options)

    def their_weights():
        actor = theirs.actor
        head = [torch.cat(pair) for pair in zip(weights(actor.mu), weights(actor.log_std), strict=True)]
        return [
            *weights(actor.latent_pi),
            *head,
            *weights(theirs.critic, theirs.critic_target),
            theirs.log_ent_coef[0],
        ]

    our_weights = [*views(ours.actor.body, *ours.critics.trained, *ours.critics.targets), *ours.log_alpha]
    copy_into(our_weights, their_weights())
    batch = replayed_to_both("Pendulum-v1", ours, theirs, monkeypatch)

    train_both(ours, theirs, batch, steps=3)
    assert_close(our_weights, their_weights(), atol=2e-5, rtol=0)
    assert ours.optimiser.mean.norm().item() == pytest.approx(momentum(theirs.actor.optimizer), rel=1e-3)
    assert ours.alpha_optimiser.mean.norm().item() == pytest.approx(momentum(theirs.ent_coef_optimizer), rel=1e-3)


def test_reward_scaling():
    theirs = sb3.common.vec_env.VecNormalize(make_vec_env("CartPole-v1", 2), gamma=0.9)
    ours, rollout = RewardScaler(2, 0.9), rollout_of("CartPole-v1", 60, lambda _: np.zeros(2, int))
    for rewards, ended in zip(rollout.rewards.numpy(), rollout.ended.numpy(), strict=True):
        theirs._update_reward(rewards)
        theirs.returns[ended] = 0
    for half in (slice(30), slice(30, None)):
        ours.observe(Batch(*(each[half] for each in rollout)))
    assert_close(ours(rollout.rewards).numpy(), theirs.normalize_reward(rollout.rewards.numpy()), atol=1e-4, rtol=0)

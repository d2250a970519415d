"""The Python functions behind the commands. A factory given as `env` takes the place of the config's id."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from classic.config import Config, EvalConfig, ValidateConfig
from classic.runtime.config import check_not_redacted, read_record
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from classic.runtime.run.trust import check_trusted

# Each function imports what it needs when it is called, so that `import classic` does not wait for torch.
if TYPE_CHECKING:
    from classic.envs.task import EnvFactory
    from classic.policy import Policy
    from classic.runtime.overrides import Advantages, Overrides, PolicyLoss
    from classic.runtime.run.trainer import Callback, Run
    from classic.validation import Verdict


def train(
    config: Config,
    *,
    env: EnvFactory | None = None,
    callbacks: Sequence[Callback] = (),
    advantages: Advantages | None = None,
    policy_loss: PolicyLoss | None = None,
) -> Run:
    """Train one seed, or with `config.seeds` several, each in a folder of its own.

    With `advantages` or `policy_loss`, the built-in algorithm runs on those seeds too, for the verdict to compare.
    """
    from classic.envs.task import Task
    from classic.runtime.overrides import Overrides
    from classic.runtime.run import loop
    from classic.several_seeds import train_seeds
    from classic.trainer import ClassicTrainer, tuned_for_small_networks

    task = Task(env or config.env, config.env_kwargs, config.max_episode_steps)
    if env:
        config = replace(config, env="")  # an id only chose the preset, and must not be reloaded in the factory's place
    recorded = replace(config, env_kwargs=task.public_kwargs)
    if recorded != config:
        say(f"--env-kwargs may hold a secret, so it is recorded as {task.public_kwargs}. Give it again to `eval`.")
    overrides = Overrides(advantages, policy_loss)
    if config.seeds:
        return train_seeds(recorded, partial(_train_seed, config, env, callbacks), overrides)
    with tuned_for_small_networks(config, task):
        build = partial(ClassicTrainer, config, task, overrides)
        return loop.train(f"classic train {config.algorithm}", recorded, build, callbacks)


def _train_seed(
    config: Config, env: EnvFactory | None, callbacks: Sequence[Callback], seed: int, out: Path, overrides: Overrides
) -> Run:
    return train(replace(config, seed=seed, seeds=(), out=str(out)), env=env, callbacks=callbacks, **vars(overrides))


def load(
    run: str | Path, *, env: str | EnvFactory | None = None, env_kwargs: str | None = None, name: str = "policy"
) -> Policy:
    """A run's saved policy: `action = policy(observation)`. A td run also has the `name` "values"."""
    from classic.envs.task import Task
    from classic.policy import Policy

    folder = Path(run).expanduser()
    if not (folder / "config.json").is_file():
        raise UserError(f"{str(run)!r} is not a run folder: it has no config.json.")
    record = read_record(folder / "config.json")
    if "env" not in record:
        raise UserError(f"{run} holds a run of `{record.get('command')}`, not of `classic train`.")
    if record["seeds"]:
        raise UserError(f"{run} holds several seeds. Give one of its seed-N folders.")
    if not (env or record["env"]):
        raise UserError(f"{run} was trained on an environment from a factory. Give --env, or pass `env=`.")
    kwargs = record["env_kwargs"] if env in (None, record["env"]) or (callable(env) and not record["env"]) else "{}"
    check_not_redacted("env_kwargs", kwargs := env_kwargs or kwargs)
    if not env:
        check_trusted("env", record["env"], folder)
    return Policy.load(folder, Task(env or record["env"], kwargs, record["max_episode_steps"]), name)


def evaluate(config: EvalConfig, *, env: EnvFactory | None = None) -> dict[str, float]:
    """The mean `return` of a run's greedy policy."""
    from classic.evaluation import assess, record_gif

    policy = load(config.run, env=env or config.env, env_kwargs=config.env_kwargs)
    if config.gif:
        record_gif(policy, Path(config.gif), config.seed)
    return assess(policy, config.episodes, config.seed).metrics


def validate(config: ValidateConfig) -> Iterator[Verdict]:
    """Train with the default settings over several seeds, and yield a verdict for each check."""
    from classic import validation

    return validation.validate(config)

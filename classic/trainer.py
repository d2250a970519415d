"""An algorithm and its loop, as a run: logged, evaluated, and with the best policy kept."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from classic.algorithms import ALGORITHMS
from classic.config import Config, ReplayConfig
from classic.envs.seeds import SELECTION_SEED
from classic.envs.task import DEFAULT_TIME_LIMIT, Task
from classic.envs.vector import Envs
from classic.evaluation import assess, interval_of, play
from classic.loops import OffPolicyLoop, OnPolicyLoop
from classic.runtime.errors import UserError, first_line
from classic.runtime.hooks import Extras
from classic.runtime.logging.terminal import say
from classic.runtime.overrides import Overrides
from classic.runtime.run.trainer import Metrics, Outcome, Rows, Trainer
from classic.runtime.system.allocator import keep_freed_memory
from classic.runtime.system.seeding import seeded
from classic.runtime.verdict import BETTER, FEWEST_UNITS, column, compare, verdict

STEPS_A_LOG_LINE = 1000
STEPS_WITHOUT_SIGNAL = 5000
SELECTION_EPISODES = 20
NEXT_STEP = "If the return was still rising, raise --steps. If it was flat or fell, try another --lr."


class ClassicTrainer(Trainer):
    shown = ("return", "loss")
    evaluates_again_on_resume = True  # The environment's code may have been edited.

    def __init__(self, config: Config, task: Task, overrides: Overrides | None = None) -> None:
        _check_fit(config, task)
        if task.limit_is_ours:
            say(f"{task.name} has no time limit, so --max-episode-steps is {DEFAULT_TIME_LIMIT:,}.")
        if isinstance(config, ReplayConfig) and config.steps <= config.warm_up:
            say(f"All {config.steps} steps are within --warm-up {config.warm_up}, so nothing will be learned.")
        with seeded(config.seed):
            self.algorithm = ALGORITHMS[config.algorithm](config, task)
        self.algorithm.overrides = overrides or Overrides()
        self.loop = (OffPolicyLoop if isinstance(config, ReplayConfig) else OnPolicyLoop)(
            self.algorithm, self.stopwatch
        )
        self.config, self.last_step = config, config.steps
        self.setup = {"observations": str(task.observations.size), "actions": str(task.actions.space)}
        self.setup["environment"] = task.name
        self.setup |= self.algorithm.overrides.checked(config.algorithm, self.algorithm.overridable)
        self.best: dict[str, Any] = {"return": -math.inf}
        self.first_returns: list[float] = []  # up to two that differ

    @cached_property
    def selection_envs(self) -> Envs:
        return Envs(self.algorithm.task, SELECTION_EPISODES)

    def train_step(self) -> Outcome:
        config, loop = self.config, self.loop
        intervals = filter(None, (STEPS_A_LOG_LINE, config.eval_every, config.save_every))
        until = min(self.last_step, *((self.step // each + 1) * each for each in intervals))
        with self.stopwatch("acting"):
            while loop.step < until:
                loop.advance()
        self.step = loop.step

        returns = loop.envs.finished_returns
        metrics = {
            "return": fmean(returns) if returns else None,
            "episodes": len(returns),
            "loss": None,
            "grad_norm": None,
        }
        self.first_returns = list(dict.fromkeys([*self.first_returns, *returns]))[:2]
        returns.clear()
        return Outcome(metrics | loop.means())

    def warnings(self, recent: Sequence[Metrics]) -> dict[str, str]:
        if len(self.first_returns) != 1 or self.step < STEPS_WITHOUT_SIGNAL:
            return {}
        return {
            "signal": f"Every episode so far has returned {self.first_returns[0]:g}, which gives little to learn from. "
            "Explore more (--entropy-coef, --final-epsilon), raise --max-episode-steps, or shape the reward."
        }

    def evaluate(self) -> Outcome:
        """Before training, the reported metrics. During it, the check that picks the policy to keep."""
        if self.step == 0:
            return self.assess()
        policy = self.algorithm.policy
        returns = play(policy, self.selection_envs, SELECTION_EPISODES, SELECTION_SEED)
        if (mean := fmean(returns)) >= self.best["return"]:
            self.best = {"return": mean, "step": self.step, "policy": copy.deepcopy(policy.state_dict())}
        return Outcome({"return": mean, **interval_of(returns)})

    def evaluate_result(self) -> Outcome:
        kept_step = self.step
        if "policy" in self.best and self.algorithm.improves_policy:
            self.evaluate()  # the last policy competes too
            self.algorithm.policy.load_state_dict(self.best["policy"])
            kept_step = self.best["step"]
            self.selection_envs.close()
        self.loop.envs.close()
        outcome = self.assess()
        return Outcome(outcome.metrics and outcome.metrics | {"policy_step": kept_step}, outcome.rows)

    def assess(self) -> Outcome:
        episodes = self.config.eval_episodes
        return assess(self.algorithm.policy, episodes, self.config.seed) if episodes else Outcome({})

    def callback_extras(self, cleanup: ExitStack) -> Extras:
        return {"model": lambda: self.algorithm.policy}

    def merit(self, evaluation: Outcome) -> float:
        return float(evaluation.metrics["return"])

    def verdict(self, before: Rows, after: Rows) -> dict[str, Any]:
        found = compare("return", column(before, "return"), column(after, "return"), "episodes")
        if len(after) < FEWEST_UNITS:
            return verdict(found, advice=f"It takes --eval-episodes {FEWEST_UNITS} or more to show a change.")
        if not found or found[0].outcome != BETTER:
            return verdict(found, advice=NEXT_STEP)
        # Even random updates often beat the untrained policy, once the best of them is kept.
        flaw = "That says little of your functions. Set seeds=[5] to compare them with the built-in ones."
        return verdict(found, flaw if self.algorithm.overrides != Overrides() else "")

    def state_dict(self) -> dict[str, Any]:
        parts = {"algorithm": self.algorithm.state_dict(), "loop": self.loop.state_dict()}
        return parts | {"best": self.best, "first_returns": self.first_returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["algorithm"])
        self.loop.load_state_dict(state["loop"])
        self.best, self.first_returns = copy.deepcopy(state["best"]), state["first_returns"]

    def export(self, folder: Path) -> None:
        self.algorithm.export(folder)


@contextmanager
def tuned_for_small_networks(config: Config, task: Task) -> Iterator[None]:
    """Threads cost more than they give on small matmuls, and Adam's fading moments go denormal and slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(config.threads or (threads if _gains_from_threads(config, task) else 1))
    torch.set_flush_denormal(True)
    keep_freed_memory()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _gains_from_threads(config: Config, task: Task) -> bool:
    if max(config.hidden, default=0) < 256:
        return False
    largest_weight = max(map(math.prod, pairwise([task.observations.size, *config.hidden, task.actions.size])))
    return largest_weight * getattr(config, "batch_size", math.inf) >= 2**23


def _check_fit(config: Config, task: Task) -> None:
    kind = "continuous" if task.actions.continuous else "discrete"
    unbounded = task.actions.continuous and not task.actions.bounded
    able = [name for name, each in ALGORITHMS.items() if each.serves in ("any", *(() if unbounded else (kind,)))]
    if config.algorithm not in able:
        needed = ALGORITHMS[config.algorithm].serves.replace("continuous", "bounded continuous")
        raise UserError(
            f"{config.algorithm} needs {needed} actions, but {task.name} has {task.actions.space}. "
            f"These would work: {' '.join(able)}."
        )
    try:
        torch.zeros(1, device=config.device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {config.device} cannot be used: {first_line(error)}. Try cpu.") from None

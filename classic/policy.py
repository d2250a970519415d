"""The greedy policy that a run saves, and that `classic eval` and `classic.load` bring back."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from classic.envs.spaces import Observations
from classic.envs.task import Task
from classic.networks import MLP
from classic.normalisers import Normaliser
from classic.runtime.errors import UserError, first_line
from classic.runtime.system.seeding import seeded

Rule = Literal["argmax", "mean", "tanh", "uniform"]


class Policy(nn.Module):
    """A network, the observation statistics that it was trained with, and how its output becomes an action."""

    def __init__(self, task: Task, body: MLP, rule: Rule, *, normalise: bool) -> None:
        super().__init__()
        self.task, self.body, self.rule = task, body, rule
        self.device = next(body.parameters()).device
        self.normaliser = Normaliser(task.observations.size).to(self.device) if normalise else None
        self.random = np.random.default_rng(0)

    def forward(self, observation: Any) -> Any:
        """The action for one of the environment's own observations, ready for `env.step`."""
        features = np.array([self.task.observations.features(observation)], np.float32)
        return self.task.actions.for_env(self.greedy(features))[0]

    def outputs(self, features: np.ndarray) -> np.ndarray:
        """Logits, action means or values, whichever the algorithm learned. [E, O] → [E, outputs]."""
        return self.body.infer(self.normalised(features))

    def normalised(self, features: np.ndarray) -> np.ndarray:
        if self.normaliser is None:
            return features
        return self.normaliser.forward(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def greedy(self, features: np.ndarray) -> np.ndarray:
        if self.rule == "uniform":
            return self.task.actions.uniform(len(features), self.random)
        outputs = self.outputs(features)
        if self.rule == "argmax":
            return outputs.argmax(1)
        return outputs if self.rule == "mean" else np.tanh(outputs[:, : self.task.actions.size])

    def save(self, folder: Path, name: str = "policy") -> None:
        folder.mkdir(exist_ok=True)
        about = {
            "sizes": self.body.sizes,
            "activation": self.body.activation,
            "rule": self.rule,
            "normalise": self.normaliser is not None,
            "table": self.task.observations.joint,
            "actions": _describe_actions(self.task),
        }
        (folder / f"{name}.json").write_text(json.dumps(about, indent=2))
        tensors = {key: tensor.cpu().clone() for key, tensor in self.state_dict().items()}
        save_file(tensors, folder / f"{name}.safetensors")

    @classmethod
    def load(cls, run: Path, task: Task, name: str = "policy") -> "Policy":
        try:
            about = json.loads((run / "model" / f"{name}.json").read_bytes())
            tensors = load_file(run / "model" / f"{name}.safetensors")
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(f"{run} holds no finished `classic` run: {first_line(error)}") from None
        if about["table"]:
            task.observations = Observations(task.observations.space, one_state_a_feature=True)
        if (about["sizes"][0], about["actions"]) != (task.observations.size, _describe_actions(task)):
            raise UserError(
                f"The policy in {run} takes {about['sizes'][0]} features and has {about['actions']} actions, "
                f"but {task.name} has {task.observations.size} and {_describe_actions(task)}."
            )
        with seeded(0):
            policy = cls(task, MLP(about["sizes"], about["activation"]), about["rule"], normalise=about["normalise"])
        policy.load_state_dict(tensors)
        return policy


def _describe_actions(task: Task) -> str:
    return f"{task.actions.size} {'continuous' if task.actions.continuous else 'discrete'}"

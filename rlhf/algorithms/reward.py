"""The reward model: Bradley-Terry on a classifier's one output, with a margin and centred scores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from classic.core.preference import bradley_terry, centring
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from classic.runtime.run.trainer import Outcome
from rlhf.config import RewardConfig
from rlhf.data.cells import brief
from rlhf.data.example import Example
from rlhf.data.order import shuffled_rows
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.model import score_head
from rlhf.model.chat.views import SCORING, scored_texts
from rlhf.model.lineage import reward_model_flaw
from rlhf.model.scorer import Scorer, reward_chat_format
from rlhf.model.sharding import laid_out_like
from rlhf.training.engine import Outputs
from rlhf.training.offline import OfflineTrainer, load_data
from rlhf.training.trainer import Inputs, pretrained_model
from rlhf.types import Tokens, Unit


class RewardModel(OfflineTrainer):
    writes = False
    encode = staticmethod(scored_texts)

    def __init__(self, config: RewardConfig, distributed: Distributed, inputs: Inputs) -> None:
        pretrained = pretrained_model(config, inputs)
        chat_format, data = load_data(config, inputs, pretrained, SCORING, scored_texts)
        for example in chain(data.train, data.held_out):
            _margin(example, config.margin)
        self.given_format, chat_format = chat_format, reward_chat_format(chat_format, pretrained)
        self.scorer = Scorer.trainable(pretrained, chat_format, config, distributed)
        super().__init__(config, distributed, data, chat_format, self.scorer.network)

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        return bradley_terry(chosen, rejected, margins) + self.config.centring_coef * centring(chosen, rejected)

    def constants(self, table: ExampleTable, rows: list[int], units: Sequence[Unit]) -> Tensor:
        return torch.tensor([_margin(table[row], self.config.margin) for row in rows])

    def measure(self, units: Sequence[Unit], constants: Tensor) -> Outputs:
        chosen, rejected = self.scorer.logits(_texts(units)).view(-1, 2).T
        terms = {"centring_loss": self.config.centring_coef * centring(chosen, rejected)}
        return {"loss": self.losses(chosen, rejected, constants), "chosen": chosen, "rejected": rejected} | terms

    def reassess(self, before: Outcome, after: Outcome) -> Outcome:
        """The export records how its check went, for the runs that will learn from it."""
        self.lineage = replace(self.lineage, flaw=reward_model_flaw(after.metrics if self.is_untouched.any() else {}))
        return before

    def train_step(self) -> Outcome:
        if self.step == 0 and self.config.probe_rows and self.scorer.has_new_head and self.scorer.is_decoder:
            self.fit_head()
        return super().train_step()

    def fit_head(self) -> None:
        """Solve for the head on the untouched model's features, before anything else moves (Kumar et al. 2022).

        A few hundred small steps from zero would leave it far from fitted, and small data sets have no more.
        """
        table = self.data.train
        rows = shuffled_rows(len(table), self.config.seed, 0, min(self.config.probe_rows, len(table)))
        rows.sort(key=table.prompt_keys.__getitem__)
        say(f"Fitting the score head on {len(rows):,} pairs first.")
        units = [scored_texts(self.chat_format, table[row]) for row in rows]
        margins = self.constants(table, rows, units)
        with torch.no_grad():
            found = self.engine.run(units, lambda batch: {"features": self.scorer.features(_texts(units[batch]))})
        chosen, rejected = found["features"].double().unflatten(0, (-1, 2)).unbind(1)

        # A Gaussian prior under which a pair's scores differ by about 1, so that there is no strength to tune.
        precision = (chosen - rejected).square().sum(1).mean()
        weight = torch.zeros_like(chosen[0], requires_grad=True)
        solver = torch.optim.LBFGS([weight], max_iter=300, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            total = self.losses(chosen @ weight, rejected @ weight, margins).sum() + precision * weight @ weight / 2
            total.backward()
            return total.detach()

        solver.step(objective)
        head = self.optimizer.weights["0.score.weight"].detach()
        head.copy_(laid_out_like(head, weight.detach().float()[None]))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "ends_with_the_turn": self.chat_format is not self.given_format,
            "text_pair": self.chat_format.text_pair,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.scorer.has_new_head and not state.get("ends_with_the_turn"):  # a head is read where it was trained
            self.chat_format = self.given_format
            self.scorer.adopt(self.chat_format)
        elif self.chat_format.text_pair and not state.get("text_pair"):
            self.chat_format = self.scorer.chat_format = self.given_format

    def export(self, folder: Path) -> None:
        model = self.network.model
        if not self.scorer.is_decoder:
            model.config.text_pair = self.chat_format.text_pair
        super().export(folder)
        self.chat_format.dated.tokenizer.save_pretrained(folder)  # Its scores would otherwise change from day to day.
        if score_head.needs_generic_class(model.config):
            score_head.write_generic_class(model, folder)
        if not self.chat_format.is_chat:  # so that it is scored as it was trained
            (folder / "chat_template.jinja").unlink(missing_ok=True)


def _texts(units: Sequence[Unit]) -> list[Tokens]:
    return [text.prompt for pair in units for text in pair]


def _margin(example: Example, default: float) -> float:
    cell = example.columns.get("margin")
    try:
        if math.isfinite(margin := default if cell in (None, "") else float(cell)):
            return margin
    except (TypeError, ValueError):
        pass
    raise UserError(f"{example.place}: 'margin' should be a number such as 0.5, but is {brief(cell)}.")

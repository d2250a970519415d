"""The reward model: Bradley-Terry on a classifier's one output, with a margin and centred scores."""

import math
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
from rlhf.data.cells import brief
from rlhf.data.example import Example
from rlhf.data.order import shuffled_rows
from rlhf.data.table import ExampleTable
from rlhf.model import score_head
from rlhf.model.chat.views import SCORING, scored_texts
from rlhf.model.lineage import reward_model_flaw
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network
from rlhf.model.scorer import Scorer, reward_chat_format
from rlhf.model.sharding import laid_out_like
from rlhf.training import Batch, Loss, OfflineTrainer
from rlhf.training.offline import pair_accuracy
from rlhf.types import Tokens


class RewardModel(OfflineTrainer):
    command = "reward"
    writes = False
    view = SCORING
    encode = staticmethod(scored_texts)

    def build_network(self, pretrained: Pretrained) -> Network:
        for example in chain(self.data.train, self.data.held_out):  # A bad margin is found before the weights load.
            _margin(example, self.config.margin)
        self.given_format, self.chat_format = self.chat_format, reward_chat_format(self.chat_format, pretrained)
        self.scorer = Scorer.trainable(pretrained, self.chat_format, self.config, self.distributed)
        return self.scorer.network

    def train_step(self) -> Outcome:
        if self.step == 0 and self.config.probe_rows and self.scorer.has_new_head and self.scorer.is_decoder:
            self.fit_head()
        batch = self.next_batch()
        loss, outputs = self.engine.forward_backward(batch, self.loss)
        grad_norm = self.engine.step()
        metrics = {"accuracy": pair_accuracy(outputs), "centring_loss": outputs["centring_loss"].double().mean().item()}
        return self.finish_step({"loss": loss, "grad_norm": grad_norm} | metrics)

    def loss(self, batch: Batch) -> Loss:
        chosen, rejected = self.scorer.logits(_texts(batch)).view(-1, 2).T
        losses, centring_losses = self.pair_losses(chosen, rejected, batch["margins"])
        outputs = {"loss": losses, "chosen": chosen, "rejected": rejected, "centring_loss": centring_losses}
        return losses / batch["denominator"], outputs

    def pair_losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
        """−log σ(r(chosen) − r(rejected) − margin) + c (r(chosen) + r(rejected))², and that last term alone."""
        centring_losses = self.config.centring_coef * centring(chosen, rejected)
        return bradley_terry(chosen, rejected, margins) + centring_losses, centring_losses

    def precompute(self, batch: Batch, table: ExampleTable) -> None:
        batch.per_row["margins"] = torch.tensor(
            [_margin(table[row], self.config.margin) for row in batch["row"].tolist()]
        )

    def reassess(self, before: Outcome, after: Outcome) -> Outcome:
        """The export records how its check went, for the runs that will learn from it."""
        self.lineage = replace(self.lineage, flaw=reward_model_flaw(after.metrics if self.is_untouched.any() else {}))
        return before

    def fit_head(self) -> None:
        """Solve for the head on the untouched model's features, before anything else moves (Kumar et al. 2022).

        A few hundred small steps from zero would leave it far from fitted, and small data sets have no more.
        """
        table = self.data.train
        rows = shuffled_rows(len(table), self.config.seed, 0, min(self.config.probe_rows, len(table)))
        rows.sort(key=table.prompt_keys.__getitem__)
        say(f"Fitting the score head on {len(rows):,} pairs first.")
        batch = Batch([scored_texts(self.chat_format, table[row]) for row in rows], {"row": torch.tensor(rows)})
        self.precompute(batch, table)
        features = self.engine.forward(batch, lambda each: self.scorer.features(_texts(each)))
        chosen, rejected = features.double().unflatten(0, (-1, 2)).unbind(1)

        # A Gaussian prior under which a pair's scores differ by about 1, so that there is no strength to tune.
        precision = (chosen - rejected).square().sum(1).mean()
        weight = torch.zeros_like(chosen[0], requires_grad=True)
        solver = torch.optim.LBFGS([weight], max_iter=300, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            losses, _ = self.pair_losses(chosen @ weight, rejected @ weight, batch["margins"])
            total = losses.sum() + precision * weight @ weight / 2
            total.backward()
            return total.detach()

        solver.step(objective)
        head = self.optimizer.weights["0.score.weight"].detach()
        head.copy_(laid_out_like(head, weight.detach().float()[None]))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"text_pair": self.chat_format.text_pair}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.chat_format.text_pair and not state.get("text_pair"):  # Format version 1 joined the two texts.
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


def _texts(batch: Batch) -> list[Tokens]:
    return [text.prompt for text in batch.sequences]


def _margin(example: Example, default: float) -> float:
    cell = example.columns.get("margin")
    try:
        if math.isfinite(margin := default if cell in (None, "") else float(cell)):
            return margin
    except (TypeError, ValueError):
        pass
    raise UserError(f"{example.place}: 'margin' should be a number such as 0.5, but is {brief(cell)}.")

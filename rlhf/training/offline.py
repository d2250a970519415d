"""The offline loop: epochs of batches from fixed data, with the loss left to the algorithm."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from classic.runtime.run.trainer import Metrics, Outcome, Rows
from classic.runtime.statistics import mean_interval, wins
from classic.runtime.verdict import Comparison, compare
from rlhf.config import OfflineConfig
from rlhf.data.example import Example, text_of
from rlhf.data.order import shuffled_rows
from rlhf.data.splits import load_tables
from rlhf.data.table import ExampleTable
from rlhf.distributed.processes import Distributed
from rlhf.evaluation.preferences import agreement
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.chat.views import View, which_fit
from rlhf.model.lineage import Lineage
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network, context_length
from rlhf.model.policy import stop_tokens
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.sampling import Request
from rlhf.training.engine import Outputs
from rlhf.training.trainer import Data, Inputs, ModelTrainer
from rlhf.types import Unit

SHOWN_REPLIES, SHOWN_TOKENS = 4, 48

Encode = Callable[[ChatFormat, Example], Unit]


def load_data(
    config: OfflineConfig, inputs: Inputs, pretrained: Pretrained, view: View, encode: Encode
) -> tuple[ChatFormat, Data]:
    """The rows that fit. One that does not is dropped whole and counted, since cutting it would change it."""
    lineage = Lineage.of(pretrained)
    loaded = load_tables(config, view.kind, inputs.get("data"), inputs.get("eval_data"), lineage.has_seen)
    chat_format, tables = cover(ChatFormat.of(config, pretrained, inputs.get("tokenizer")), view, *loaded)
    limit = min(config.max_length, context_length(pretrained.config), chat_format.tokenizer.model_max_length)

    def fitting(table: ExampleTable, name: str) -> ExampleTable:
        fits = np.fromiter(which_fit(table, lambda each: max(map(len, encode(chat_format, each))), limit), bool)
        if not fits.all():
            message = f"{(~fits).sum():,} of {len(table):,} {name} rows are longer than {limit:,} tokens"
            message += f" (the first: {table[int(fits.argmin())].place})"
            advice = "Raise --max-length" if limit == config.max_length else "The model reads no more"
            if name == "training" and not fits.any():
                raise UserError(f"{message}, so none is left. {advice}.")
            note(f"Dropped: {message}. {advice}.")
        return table.select(fits)

    return chat_format, Data(fitting(tables[0], "training"), fitting(tables[1], "held-out"), lineage)


class OfflineTrainer(ModelTrainer):
    shown: tuple[str, ...] = ("loss", "accuracy")
    writes = True
    config: Any
    encode: Encode

    def __init__(
        self, config: OfflineConfig, distributed: Distributed, data: Data, chat_format: ChatFormat, network: Network
    ) -> None:
        super().__init__(config, distributed, data, chat_format, network)
        self.steps_an_epoch = math.ceil(len(data.train) / config.batch_size)
        planned = math.ceil(config.epochs * self.steps_an_epoch)
        self.last_step = config.steps or planned
        self.annealing_steps = max(planned, self.last_step)

    @abstractmethod
    def measure(self, units: Sequence[Unit], constants: Tensor) -> Outputs:
        """For a micro-batch: `loss`, and for pairs the scores `chosen` and `rejected`. → [B] each."""

    def constants(self, table: ExampleTable, rows: list[int], units: Sequence[Unit]) -> Tensor:
        """What the loss needs of each row that training does not change. → [B, ...]."""
        return torch.zeros(len(rows))

    def terms_in(self, units: Sequence[Unit]) -> int:
        """What the sum of the losses is divided by."""
        return len(units)

    def train_step(self) -> Outcome:
        size, batch_size = len(self.data.train), self.config.batch_size
        epoch, start = self.step // self.steps_an_epoch, self.step % self.steps_an_epoch * batch_size
        rows = shuffled_rows(size, self.config.seed, epoch * size + start, min(batch_size, size - start))
        loss, measures = self.run(self.data.train, rows)
        metrics = {"loss": loss, "grad_norm": self.descend(), "epoch": epoch + (start + len(rows)) / size}
        if "chosen" in measures:
            metrics["accuracy"] = float(wins(measures["chosen"], measures["rejected"]).mean())
        metrics |= {name: float(values.mean()) for name, values in measures.items() if name.endswith("_loss")}
        self.step += 1
        return Outcome(metrics)

    def warnings(self, recent: Sequence[Metrics]) -> dict[str, str]:
        if any(line["grad_norm"] != 0 for line in recent):
            return {}
        advice = "The loss is saturated: start again with a lower --lr, or fewer --epochs."
        return {
            "signal": f"The gradient was exactly 0 in the last {len(recent)} steps, so nothing was learned. {advice}"
        }

    @torch.no_grad()
    def evaluate(self) -> Outcome:
        if not (examples := list(self.data.held_out)):
            return Outcome({})
        loss, measures = self.run(self.data.held_out, range(len(examples)))
        rows = [
            example.as_row(other_columns=False)
            | {"scores": {name: float(values[index]) for name, values in measures.items()}}
            for index, example in enumerate(examples)
        ]
        if self.writes:
            _, firsts = np.unique(self.data.held_out.prompt_keys, return_index=True)
            shown = [index for index in sorted(firsts)[:SHOWN_REPLIES] if examples[index].prompt[-1]["content"]]
            for index, reply in zip(shown, self.replies_to([examples[index] for index in shown]), strict=True):
                rows[index]["model_reply"] = reply
        if "chosen" in measures:
            metrics = agreement(self.data.held_out, measures["chosen"], measures["rejected"])
        else:
            interval = mean_interval(measures["loss"], self.data.held_out.prompt_keys, measures["tokens"])
            metrics = dict(zip(("loss_low", "loss_high"), interval, strict=True))
        return Outcome({"loss": loss, **metrics, "rows": len(examples)}, rows)

    def replies_to(self, examples: Sequence[Example]) -> list[str]:
        """The start of the likeliest reply to each, for the report."""
        context, stops = self.network.context_length, stop_tokens(self.network, self.chat_format.tokenizer)
        prompts = [self.chat_format.prompt(example, context) for example in examples]
        requests = [Request.within(context, prompt, SHOWN_TOKENS) for prompt in prompts]
        with self.network.for_rollout() as network:
            replies = [reply for (reply,) in generate(network, requests, 1, 0, stops)]
        reader = ReplyReader(self.chat_format)
        return [
            text_of([reader.message(prompt, reply.tokens, reply.finished)]) + ("" if reply.finished else " […]")
            for prompt, reply in zip(prompts, replies, strict=True)
        ]

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        old, new = (wins(scores(rows, "chosen"), scores(rows, "rejected")).tolist() for rows in (before, after))
        return compare("accuracy", old, new, "prompts", prompts)

    def run(self, table: ExampleTable, rows: Sequence[int]) -> tuple[float, dict[str, np.ndarray]]:
        """The mean loss and each row's measures. Gradients are added up too, unless they are off."""
        units = [self.encode(self.chat_format, table[row]) for row in rows]
        terms = self.terms_in(units)
        # Neighbours share their prefixes in a pack, and their padding on the stock path.
        keys = [unit[0].prompt if self.network.packed else [max(map(len, unit))] for unit in units]
        order = sorted(range(len(units)), key=keys.__getitem__)
        units = [units[index] for index in order]
        constants = self.constants(table, [rows[index] for index in order], units).to(self.network.device)

        def work(batch: slice) -> Outputs:
            measures = self.measure(units[batch], constants[batch])
            return measures | {"loss": measures["loss"] / terms}

        back = np.argsort(order)
        measures = {name: each.double().numpy()[back] for name, each in self.engine.run(units, work).items()}
        return float(measures["loss"].sum()), measures | {"loss": measures["loss"] * terms}


def scores(rows: Rows, name: str) -> np.ndarray:
    """One of the measures in an evaluation's rows."""
    return np.array([row["scores"][name] for row in rows], float)

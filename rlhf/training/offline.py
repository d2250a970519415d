"""What the trainers that learn from fixed data share: epochs of batches, and evaluation."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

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
from rlhf.model.chat import views
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.replies import ReplyReader
from rlhf.model.chat.views import View, which_fit
from rlhf.model.lineage import Lineage
from rlhf.model.loading import Pretrained
from rlhf.model.network import Network, context_length
from rlhf.model.policy import Policy, stop_tokens
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.sampling import Request
from rlhf.training.batch import Batch
from rlhf.training.engine import Loss, Outputs
from rlhf.training.trainer import Data, Inputs, ModelTrainer, pretrained_model
from rlhf.types import Unit

SHOWN_REPLIES, SHOWN_TOKENS = 4, 48

Encode = Callable[[ChatFormat, Example], Unit]


def load_data(config: OfflineConfig, inputs: Inputs, view: View, encode: Encode) -> tuple[Pretrained, ChatFormat, Data]:
    """The rows that fit. One that does not is dropped whole and counted, since cutting it would change it."""
    lineage = Lineage.of(pretrained := pretrained_model(config, inputs))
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

    return pretrained, chat_format, Data(fitting(tables[0], "training"), fitting(tables[1], "held-out"), lineage)


class OfflineTrainer(ModelTrainer):
    """Learns from fixed data. A subclass writes `loss`, and `train_step` from `next_batch` to `finish_step`."""

    shown: tuple[str, ...] = ("loss", "accuracy")
    writes = True
    """Whether the model writes text, so that the report can show some."""
    config: Any
    needs_reference = False
    """Whether the loss calls `self.policy.reference_logprobs`."""
    view = views.SFT
    """Which rows it reads, and what it makes of them."""

    def __init__(self, config: OfflineConfig, distributed: Distributed, inputs: Inputs) -> None:
        self.config, self.distributed = config, distributed
        pretrained, self.chat_format, self.data = load_data(config, inputs, self.view, self.encode)
        network = self.build_network(pretrained)
        super().__init__(config, distributed, self.data, self.chat_format, network)
        self.steps_per_epoch = math.ceil(len(self.data.train) / config.batch_size)
        planned = math.ceil(config.epochs * self.steps_per_epoch)
        self.last_step = config.steps or planned
        self.annealing_steps = max(planned, self.last_step)

    @staticmethod
    def encode(chat_format: ChatFormat, example: Example) -> Unit:
        """An example's sequences. By default they are the assistant's turns in a demonstration."""
        return views.demonstration(chat_format, example)

    def build_network(self, pretrained: Pretrained) -> Network:
        self.policy = Policy(
            pretrained, self.chat_format, self.config, self.distributed, with_reference=self.needs_reference
        )
        return self.policy.network

    @abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """Each row's loss over `batch["denominator"]`, with the undivided losses as the output `loss`."""

    def loss_denominator(self, batch: Batch) -> int:
        """What the sum of the rows' losses is divided by."""
        return len(batch)

    def precompute(self, batch: Batch, table: ExampleTable) -> None:
        """Add to the batch what the loss needs and training does not change. `batch["row"]` indexes the table."""

    def next_batch(self) -> Batch:
        """This step's rows. Every epoch takes each row once, in a new order."""
        size, batch_size = len(self.data.train), self.config.batch_size
        epoch, start = self.step // self.steps_per_epoch, self.step % self.steps_per_epoch * batch_size
        rows = shuffled_rows(size, self.config.seed, epoch * size + start, min(batch_size, size - start))
        return self.batch_of(self.data.train, rows)

    def batch_of(self, table: ExampleTable, rows: Sequence[int]) -> Batch:
        units = [self.encode(self.chat_format, table[row]) for row in rows]
        # Neighbours share their prefixes in a pack, and their padding on the stock path.
        keys = [unit[0].prompt if self.network.packed else [max(map(len, unit))] for unit in units]
        order = sorted(range(len(units)), key=keys.__getitem__)
        batch = Batch([units[index] for index in order], {"row": torch.tensor([rows[index] for index in order])})
        batch.per_row["denominator"] = torch.full((len(batch),), self.loss_denominator(batch))
        self.precompute(batch, table)
        return batch

    def finish_step(self, metrics: Metrics) -> Outcome:
        """Count the step, and return its metrics."""
        size, (epoch, batches) = len(self.data.train), divmod(self.step, self.steps_per_epoch)
        self.step += 1
        return Outcome({**metrics, "epoch": epoch + min((batches + 1) * self.config.batch_size, size) / size})

    def warnings(self, recent: Sequence[Metrics]) -> dict[str, str]:
        if any(line.get("grad_norm") != 0 for line in recent):
            return {}
        advice = "The loss is saturated: start again with a lower --lr, or fewer --epochs."
        return {
            "signal": f"The gradient was exactly 0 in the last {len(recent)} steps, so nothing was learned. {advice}"
        }

    @torch.no_grad()
    def evaluate(self) -> Outcome:
        if not (examples := list(self.data.held_out)):
            return Outcome({})
        batch = self.batch_of(self.data.held_out, range(len(examples)))
        loss, outputs = self.engine.evaluate(batch, self.loss)
        outputs = {**outputs, **({} if "chosen" in outputs else {"tokens": batch.lengths})}
        per_row = {name: values[batch["row"].argsort()].double().numpy() for name, values in outputs.items()}
        rows = [
            example.as_row(other_columns=False)
            | {"scores": {name: float(values[index]) for name, values in per_row.items()}}
            for index, example in enumerate(examples)
        ]
        if self.writes:
            _, firsts = np.unique(self.data.held_out.prompt_keys, return_index=True)
            shown = [index for index in sorted(firsts)[:SHOWN_REPLIES] if examples[index].prompt[-1]["content"]]
            for index, reply in zip(shown, self.replies_to([examples[index] for index in shown]), strict=True):
                rows[index]["model_reply"] = reply
        if "chosen" in per_row:
            metrics = agreement(self.data.held_out, per_row["chosen"], per_row["rejected"])
        else:
            interval = mean_interval(per_row["loss"], self.data.held_out.prompt_keys, per_row["tokens"])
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
        return [text_of([reader.message(reply)]) + ("" if reply.finished else " […]") for reply in replies]

    def compare(self, before: Rows, after: Rows, prompts: np.ndarray) -> list[Comparison]:
        if "chosen" not in after[0]["scores"]:
            old, new = (scores(rows, "loss").tolist() for rows in (before, after))
            return compare("loss", old, new, "prompts", prompts, scores(after, "tokens"))
        old, new = (wins(scores(rows, "chosen"), scores(rows, "rejected")).tolist() for rows in (before, after))
        return compare("accuracy", old, new, "prompts", prompts)


def pair_accuracy(outputs: Outputs) -> float:
    return float(wins(outputs["chosen"].numpy(), outputs["rejected"].numpy()).mean(dtype=float))


def scores(rows: Rows, name: str) -> np.ndarray:
    """One of the per_row in an evaluation's rows."""
    return np.array([row["scores"][name] for row in rows], float)

"""A reward model, or any classifier with a named label, as a reward."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from classic.runtime.config import json_object
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from rlhf.config import ModelConfig
from rlhf.data.columns import listing
from rlhf.data.example import Example, assistant
from rlhf.distributed.processes import Distributed
from rlhf.model.batching import MicroBatcher
from rlhf.model.chat.coverage import Forms, say_unused
from rlhf.model.chat.format import ChatFormat, date_of_run
from rlhf.model.chat.views import SCORING
from rlhf.model.fingerprint import fingerprint
from rlhf.model.lineage import Lineage
from rlhf.model.loading import ModelSource, Pretrained
from rlhf.model.memory import within_memory
from rlhf.model.policy import Policy
from rlhf.model.scorer import Scorer, reads_text_pairs
from rlhf.rewards.base import Reward, TrainerState
from rlhf.types import Continuation, Tokens, Trajectory


class ModelReward(Reward):
    """Replies reach it as text and are encoded in its own way, so its tokenizer need not be the policy's."""

    required = True  # or a reply could dodge a low score by being too long to read

    def __init__(self, source: ModelSource, label: str | None, config: ModelConfig, text_pair: bool | None) -> None:
        """`text_pair` says whether it takes the prompt and the reply as two texts. None leaves that to the model."""
        self.pretrained, self.config = Pretrained(source, config.trust_remote_code), config
        self.batcher = MicroBatcher(config.micro_batch_tokens)
        shown = source if isinstance(source, str) else type(source).__name__
        self.name = label.lower() if label else Path(shown).name
        described = self.pretrained.config
        if not self.pretrained.is_classifier:
            raise UserError(
                f"{shown} is not a reward model: it has no trained score head. Train one with `rlhf reward`."
            )
        labels = {str(name).lower(): index for index, name in described.id2label.items()}
        self.label = labels.get(label.lower()) if label else None
        if self.label is None and (label or len(labels) > 1):
            raise UserError(
                f"{shown} has the labels {listing(described.id2label.values())}. "
                f"Name the one to reward, as in {shown}:{described.id2label[len(labels) - 1]}."
            )
        self.independent_labels = len(labels) == 1 or described.problem_type == "multi_label_classification"
        self.gives_probability = self.label is not None and described.problem_type != "regression"
        text_pair = reads_text_pairs(self.pretrained) if text_pair is None else text_pair
        arguments = json_object("template_kwargs", self.pretrained.training_record.get("template_kwargs", "{}"))
        self.chat_format = ChatFormat(self.pretrained.tokenizer(), text_pair, arguments, date_of_run(config), text_pair)
        self.writes_the_date = self.chat_format.writes_the_date
        self.forms = Forms(self.chat_format, SCORING, frozen=True)
        if text_pair:
            say(f"{self.name} is given the prompt and the reply as a pair of texts. To join them, write {shown}@text.")

    @property
    def kind(self) -> str:
        return "a model" if self.label is None else f"a model's {self.name}"

    @property
    def fingerprint(self) -> str:
        self.scorer  # noqa: B018  Loading it fetches its files.
        return fingerprint(self.pretrained)

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage.of(self.pretrained)

    def check(self, example: Example) -> None:
        self.forms.add(example if example.replies else replace(example, replies=([assistant("Hello")],)))

    def finish_checks(self) -> None:
        self.chat_format, findings = self.forms.best_template()
        if problem := next((finding.problem for finding in findings.values() if finding.problem), None):
            raise UserError(f"The reward model {self.name} cannot score {problem}")
        say_unused(findings.values(), f"The reward model {self.name}")

    def reads_tokens_of(self, policy: Policy) -> bool:
        """Whether it is a decoder that can be run on the policy's own token ids."""
        model, theirs = self.scorer.network.model, policy.network
        return (
            self.scorer.is_decoder
            and self.chat_format.tokenizer.get_vocab() == policy.chat_format.tokenizer.get_vocab()
            and model.get_input_embeddings().num_embeddings >= theirs.head.projection.out_features
            and self.scorer.network.context_length >= theirs.context_length
        )

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.trained(self.pretrained, self.chat_format, Distributed(self.config))

    @torch.no_grad()
    def __call__(self, replies: Sequence[Trajectory], state: TrainerState) -> list[float | None]:
        """The one output, or the named one: a probability, unless it is a regression. None for too long a text."""
        network = self.scorer.network
        sequences = [self._tokens_of(reply) for reply in replies]
        limit = min(network.context_length, self.chat_format.tokenizer.model_max_length)
        order = [index for index, tokens in enumerate(sequences) if len(tokens) <= limit]
        if too_long := len(replies) - len(order):
            say(f"{too_long} replies are longer than the {limit:,} tokens that {self.name} reads, and get no score.")
        order.sort(key=lambda index: sequences[index] if network.packed else [len(sequences[index])])

        texts = [sequences[index] for index in order]
        found = within_memory(lambda: self._scores(texts), self.batcher.shrink, f"{self.name} cannot read one reply.")
        by_index = dict(zip(order, found, strict=True))
        return [by_index.get(index) for index in range(len(replies))]

    def _tokens_of(self, reply: Trajectory) -> Tokens:
        example, messages = reply.example, reply.messages
        if reply.episode:  # What a tool or an environment says must not pass for a turn of its own.
            as_text = self.chat_format.without_control_tokens
            prompt, messages = (
                [each | {"content": as_text(each["content"])} for each in part] for part in (example.prompt, messages)
            )
            example = replace(example, prompt=prompt)
        return self.chat_format.scored_text(example, messages)

    def _scores(self, texts: list[Tokens]) -> list[float]:
        scores = []
        for batch in self.batcher.split([[Continuation.after(text)] for text in texts], [self.scorer.network]):
            logits = self.scorer.logits(texts[batch])
            if not logits.isfinite().all():
                raise UserError(f"The reward model {self.name} gives scores that are not finite.")
            if self.gives_probability:
                logits = logits.sigmoid() if self.independent_labels else logits.softmax(1)
            scores += logits[:, self.label or 0].tolist()
        return scores

    def metrics(self, reply: Trajectory, score: float | None) -> dict[str, float | None]:
        if not self.gives_probability:
            return {}
        return {f"{self.name}_rate": None if score is None else float(score > 0.5)}

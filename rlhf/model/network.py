"""A transformers model behind one interface, on the packed path or on the stock one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PretrainedConfig, PreTrainedModel

from rlhf.model.attention.interface import AttentionShape, Layout
from rlhf.model.attention.packing import pack
from rlhf.model.kernels.activations import fewer_activations
from rlhf.model.kernels.head import Head, entropy_of
from rlhf.model.kernels.layers import blocks_of, checkpoint_activations, linear_layers, weight_and_bias
from rlhf.model.kernels.precision import widened
from rlhf.types import Continuation, Tokens

# These number their positions from just after the pad id, so a few of their position embeddings go unused.
_ROBERTA_FAMILY = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "luke", "ibert")


def context_length(config: PretrainedConfig) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the frequencies change, so a token's log-prob would depend on its batch.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    if any(name in config.model_type for name in _ROBERTA_FAMILY):
        return config.max_position_embeddings - config.pad_token_id - 1
    return max(getattr(config, "max_position_embeddings", None) or 0, 0) or 2**20


class Footprint(NamedTuple):
    held: int
    """Bytes for the weights, with gradients, Adam's moments and a reference or inference copy."""
    widths: int
    """The inputs and outputs of all the trunk's matmuls, for one token."""


@dataclass
class Network:
    """The model always stays in evaluation mode, so no dropout of any kind enters a ratio."""

    model: PreTrainedModel
    dtype: torch.dtype
    """What matmuls are computed in. Trainable weights are fp32 regardless."""
    packed: bool = False
    attention_shapes: list[AttentionShape] = field(default_factory=list)
    sibling_layers: list[list[str]] = field(default_factory=list)
    """The names of linear layers that read the same input."""
    attends_in_blocks: bool = False
    can_replay: bool | None = None
    """Whether its decode step works as a CUDA graph, once that has been tried."""
    ignores_padding: bool | None = None
    """Whether the stock path may pad its prompts, once that has been tried."""
    shards: int = 1
    """How many processes its weights are spread over."""
    recomputes: bool = False
    adapted: PeftModel | None = None
    """PEFT's handle on the model, if it has LoRA."""

    @cached_property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def head(self) -> Head:
        return Head.of(self.model)

    @cached_property
    def context_length(self) -> int:
        return context_length(self.model.config)

    @cached_property
    def footprint(self) -> Footprint:
        """It is first asked for once the network is ready to train."""
        sizes = (
            each.numel() * each.element_size() * (6 if each.requires_grad else 2) for each in self.model.parameters()
        )
        widths = sum(sum(weight_and_bias(layer)[0].shape) for layer in linear_layers(self.model.base_model))
        return Footprint(sum(sizes) // self.shards, widths)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute in fp32 for a while, for checks that rounding would drown."""
        dtype, self.dtype = self.dtype, torch.float32
        try:
            with widened(self.model, blocks_of(self.model)):
                yield
        finally:
            self.dtype = dtype

    def recompute_activations(self) -> None:
        """From now on: a third more work, for far less memory."""
        checkpoint_activations(self.model)
        self.recomputes = True

    def for_rollout(self) -> AbstractContextManager["Network"]:
        """A network that this process can run without the others. All of them must enter."""
        return nullcontext(self)

    def for_export(self) -> "Network":
        """A network whose weights are whole on the main process. All of them must ask."""
        return self

    def trunk(self, **inputs: Any) -> Any:
        return self.model.base_model(**inputs)

    def whole_model(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def run(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """The last hidden states of a flat row of tokens. [tokens] → [tokens, H]."""
        # Without a mask, GPT-2 looks for padding, which reads tokens back from the device.
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        with fewer_activations() if self._keeps_fewer_activations() else nullcontext():
            output = self.trunk(**{name: each[None] for name, each in inputs.items()}, use_cache=False, layout=layout)
        return output.last_hidden_state.squeeze(0)

    def _keeps_fewer_activations(self) -> bool:
        """That takes 3% longer on a CPU, which is worth it where Adam's moments have filled the memory."""
        is_plain = not self.recomputes and self.shards == 1 and not self.adapted
        return is_plain and self.device.type == "cpu" and torch.is_grad_enabled()

    def states(self, continuations: Sequence[Continuation]) -> Tensor:
        """The hidden state that predicts each token. → [N, H]."""
        with self.autocast():
            if not self.packed:
                return self._padded(self.trunk, "last_hidden_state", continuations)
            layout = pack([each.inputs for each in continuations], self.device, in_blocks=self.attends_in_blocks)
            places = [path[len(each.prompt) - 1 :] for each, path in zip(continuations, layout.paths, strict=True)]
            hidden, chosen = self.run(layout.tokens, layout.positions, layout), torch.cat(places)
            # A group's first tokens share a place. On its device, each of these sums their gradients in a fixed order.
            return hidden.index_select(0, chosen) if hidden.is_cpu else hidden[chosen]

    def logprobs(
        self, continuations: Sequence[Continuation], temperature: float = 1.0, states: Tensor | None = None
    ) -> Tensor:
        """The log-prob of each token, continuation after continuation. → [N] in fp32."""
        targets = torch.tensor([token for each in continuations for token in each.tokens], device=self.device)
        with self.autocast():
            if self.packed:
                return self.head.logprobs(
                    self.states(continuations) if states is None else states, targets, temperature
                )
            logits = self._padded(self.whole_model, "logits", continuations).float() / temperature
            return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]

    def entropy(self, continuations: Sequence[Continuation], temperature: float = 1.0) -> Tensor:
        """The entropy of the distribution that each token was drawn from, with its gradient. → [N] in fp32."""
        with self.autocast():
            if self.packed:
                return self.head.entropy(self.states(continuations), temperature)
            return entropy_of(self._padded(self.whole_model, "logits", continuations).float() / temperature)

    def pad(self, sequences: Sequence[Tokens], filler: int = 0, side: str = "right") -> tuple[Tensor, Tensor]:
        """Tokens and their attention mask, for the stock path. → twice [B, longest]."""
        rows = [torch.tensor(each) for each in sequences]
        tokens = pad_sequence(rows, True, filler, side)
        mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
        return tokens.to(self.device), mask.to(self.device)

    def _padded(self, model: Callable[..., Any], output: str, continuations: Sequence[Continuation]) -> Tensor:
        """The stock path. Padding goes on the right, where no causal model of any kind can see it."""
        tokens, mask = self.pad([each.inputs for each in continuations])
        outputs = model(input_ids=tokens, attention_mask=mask, use_cache=False)[output]
        places = [
            row * tokens.shape[1] + place
            for row, each in enumerate(continuations)
            for place in range(len(each.prompt) - 1, len(each) - 1)
        ]
        return outputs.flatten(0, 1)[places]

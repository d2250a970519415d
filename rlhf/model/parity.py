"""Choose the packed path for a model only after seeing it give what stock transformers gives.

The comparison is always in fp32. In half precision, rounding alone differs by more than a wrong attention scale does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from classic.runtime.errors import first_line
from classic.runtime.kernels.private import swap_attention
from rlhf.model.attention.interface import LAYOUT_ATTENTION, AttentionShape, Layer, key_dtype
from rlhf.model.attention.packing import Pack, pack
from rlhf.model.kernels.fused import fuse_layers
from rlhf.model.kernels.layers import ADAPTER, linear_layers, use_fast_matmuls, use_fp32_residual
from rlhf.model.memory import is_out_of_memory
from rlhf.model.network import Network
from rlhf.types import Continuation, Tokens

Measure = Callable[[Network, Sequence[Continuation]], Tensor]

PROBE_TEXT = "The ferry leaves at nine, and the crossing takes two hours when the sea is calm enough for it to sail."
_TOLERANCE = 1e-4


def probe_of(text: Tokens) -> list[Continuation]:
    """Two prompts with a common start, one of them with two continuations: every branch that a pack has."""
    text = (text * 16)[:16]
    return [Continuation(text[:5], text[5:9]), Continuation(text[:5], text[9:12]), Continuation(text[:2], text[11:])]


@torch.no_grad()
def choose_path(network: Network, probe: list[Continuation], measure: Measure) -> str | None:
    """Move the network to the packed path, or leave it on the stock one and return the reason."""
    model, config = network.model, network.model.config
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        swap_attention(model, "eager")  # This is the one stock implementation that applies the cap.
    if not model.can_generate() and not hasattr(model, "score"):
        use_fast_matmuls(model)
        return "it is an encoder"
    fused = []
    with network.in_float32(), _adapters_moved(model):
        expected = measure(network, probe)
        use_fast_matmuls(model)
        stock_attention, network.packed = swap_attention(model, LAYOUT_ATTENTION), True
        try:
            survey = _Survey.of(network, probe[0].prompt)
            fused = fuse_layers(model.base_model, survey.feed_matmuls)
            reason = _structural_obstacle(model, survey) or _mismatch(measure(network, probe), expected)
        except Exception as error:  # Any architecture may come here, and the stock path has just worked.
            if is_out_of_memory(error):
                raise
            reason = f"its layers do not take a pack ({first_line(error)})"
    if reason:
        swap_attention(model, stock_attention)
        network.packed = False
        for layer in fused:
            del layer.forward
        return reason
    network.attention_shapes, network.sibling_layers = survey.shapes, survey.siblings
    use_fp32_residual(model)
    return None


def flex_obstacle(shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> str | None:
    """Why FlexAttention cannot take the place of tiles, if it cannot. This compiles all that training will call.

    The two are compared on random queries, keys and values, since a whole model would amplify their rounding.
    """
    generator = torch.Generator().manual_seed(0)

    def gap(shape: AttentionShape, length: int) -> float:
        # Long enough for blocks that are skipped.
        sequences = [[3] * 90 + [branch] * length for branch in (6, 8)]
        tiles, blocks = (pack(sequences, device, in_blocks=each) for each in (False, True))
        tokens, keys_in = len(tiles.tokens), key_dtype(dtype, device)
        query, key, value, direction = (
            torch.randn(size, generator=generator).to(device, kind).requires_grad_()
            for size, kind in (
                ((shape.heads, tokens, shape.key_size), keys_in),
                ((shape.kv_heads, tokens, shape.key_size), keys_in),
                ((shape.kv_heads, tokens, shape.value_size), dtype),
                ((tokens, shape.heads, shape.value_size), dtype),
            )
        )
        outputs = (layout.attend(shape.layer, query, key, value) for layout in (tiles, blocks))
        expected, found = ((each, *torch.autograd.grad(each, (query, key, value), direction)) for each in outputs)
        gaps = [(mine - each).float().norm() / each.float().norm() for mine, each in zip(found, expected, strict=True)]
        return torch.stack(gaps).max().nan_to_num(torch.inf).item()

    distinct = dict.fromkeys(replace(shape, layer=replace(shape.layer, index=0)) for shape in shapes)
    try:
        with torch.enable_grad():
            # A second length brings up the kernel for any length, which runs will use.
            worst = max(gap(shape, length) for shape in distinct for length in (120, 180))
    except Exception as error:  # It needs Triton, a C compiler and a head size that fits the GPU.
        return first_line(error)
    return None if worst <= (1e-3 if dtype == torch.float32 else 3e-2) else f"it is off by {worst:.2g}"


@contextmanager
def _adapters_moved(model: nn.Module) -> Iterator[None]:
    """A new adapter adds zero, which would hide a mistake in how it is applied."""
    weights = [layer.lora_B[ADAPTER].weight for layer in model.modules() if isinstance(layer, LoraLayer)]
    originals = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = weight + torch.arange(weight.numel(), device=weight.device).sin().view_as(weight) / 500
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


def _structural_obstacle(model: Any, survey: "_Survey") -> str | None:
    """What a short probe's numbers could miss."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    # A convolution, or the recurrence that follows it, runs along the row whatever the layout says.
    convolves = any(isinstance(layer, nn.Conv1d) for layer in survey.ran)
    if convolves or kinds - {"full_attention", "sliding_attention"}:
        return "it has layers other than plain attention"
    layers = [shape.layer for shape in survey.shapes]
    if [layer.index for layer in layers] != list(range(config.num_hidden_layers)):
        return "not every layer attends through transformers' attention interface"
    slides = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if slides and not any(layer.window for layer in layers):
        return "its sliding window is applied only through a mask"
    return None


def _mismatch(packed: Tensor, stock: Tensor) -> str | None:
    gap = (packed - stock).abs().mean() / stock.abs().mean().clamp(min=1.0)
    return None if gap <= _TOLERANCE else f"its packed outputs differ from stock ones by {gap:.2g}"


@dataclass
class _Survey:
    """What one pass through a model shows of it. It is that pass's layout, to see what each layer asks for."""

    pack: Pack
    shapes: list[AttentionShape] = field(default_factory=list)
    siblings: list[list[str]] = field(default_factory=list)
    """The names of linear layers that read the same input, in the order in which they do."""
    feed_matmuls: set[nn.Module] = field(default_factory=set)
    ran: set[nn.Module] = field(default_factory=set)
    """The layers that ran, and their children, whose weights they may have read directly."""

    @classmethod
    def of(cls, network: Network, tokens: Tokens) -> "_Survey":
        survey, names = (
            cls(pack([tokens], network.device)),
            {each: name for name, each in network.model.named_modules()},
        )
        calls: list[tuple[nn.Module, Any, Any]] = []  # Holding the tensors keeps their ids distinct.
        with ExitStack() as hooks:
            for module in network.model.base_model.modules():
                hooks.enter_context(module.register_forward_hook(lambda *call: calls.append(call)))
            network.run(survey.pack.tokens, survey.pack.positions, survey)
        linear, readers = set(linear_layers(network.model)), defaultdict(list)
        for module, inputs, _ in calls:
            survey.ran |= {module, *module.children()}
            if module in linear and inputs:
                readers[id(inputs[0])].append(names[module])
        survey.siblings = [each for each in readers.values() if len(each) > 1]
        survey.feed_matmuls = {module for module, _, output in calls if id(output) in readers}
        return survey

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.shapes.append(AttentionShape(layer, len(query), len(key), key.shape[-1], value.shape[-1]))
        return self.pack.attend(layer, query, key, value)

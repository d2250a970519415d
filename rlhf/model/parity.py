"""Choose the packed path for a model only after seeing it give what stock transformers gives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from classic.runtime.errors import first_line
from rlhf.group import Continuation
from rlhf.model.attention import LAYOUT_ATTENTION, Layer
from rlhf.model.network import Network
from rlhf.model.packing import Pack, pack

Measure = Callable[[Network, Sequence[Continuation]], Tensor]

# Two prompts with a common start, one of them with two continuations: every branch that a pack has.
_PROBE = [
    Continuation([3, 4, 5, 6, 7], [8, 9, 10, 11]),
    Continuation([3, 4, 5, 6, 7], [12, 5, 9]),
    Continuation([3, 4, 10], [7, 6, 13, 4, 8]),
]


def choose_path(network: Network, measure: Measure = Network.logprobs) -> str | None:
    """Move the network to the packed path, or leave it on the stock one and return the reason."""
    config = network.model.config
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # the one stock implementation that applies the cap
    if not network.model.can_generate() and not hasattr(network.model, "score"):
        return "it is an encoder"
    stock_attention = config._attn_implementation
    with torch.no_grad():
        expected = measure(network, _PROBE)
        config._attn_implementation, network.packed = LAYOUT_ATTENTION, True
        try:
            reason = _structural_obstacle(network) or _mismatch(measure(network, _PROBE), expected, network)
        except Exception as error:  # any architecture may come here, and the stock path has just worked
            reason = f"its layers do not take a pack ({first_line(error)})"
    if reason:
        config._attn_implementation, network.packed = stock_attention, False
    return reason


def choose_attention(network: Network) -> str | None:
    """Move a packed network to FlexAttention, or leave it on tiles and return the reason."""
    # Long enough for blocks that are skipped. A second length brings up the kernel for any length, which runs will use.
    probes = [[Continuation([3, 4, 5] * 30, [token, 7, 9] * length) for token in (6, 8)] for length in (40, 60)]
    embedded = []

    def keep_gradient(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        embedded.append(output.requires_grad_())

    def states_and_gradients() -> Iterator[Tensor]:
        for probe in probes:
            with network.model.get_input_embeddings().register_forward_hook(keep_gradient), torch.enable_grad():
                states = network.states(probe).float()
            direction = torch.arange(states.numel(), device=states.device).sin().view_as(states)
            yield from (states.detach(), torch.autograd.grad(states, embedded.pop(), direction)[0].float())
        with torch.inference_mode():
            states = network.states(probes[0]).float()
        yield states

    try:
        expected = list(states_and_gradients())
        network.attends_in_blocks = True
        gap = max(
            (found - each).norm() / each.norm() for found, each in zip(states_and_gradients(), expected, strict=True)
        )
        reason = None if gap <= (1e-2 if network.dtype == torch.float32 else 0.25) else f"it is off by {gap:.2g}"
    except Exception as error:  # it needs Triton, a C compiler and a head size that fits the GPU
        reason = first_line(error)
    network.attends_in_blocks = not reason
    return reason


def _structural_obstacle(network: Network) -> str | None:
    """What a short probe's numbers could miss."""
    model, config = network.model, network.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        return "it has layers other than plain attention"

    survey = _Survey(pack([_PROBE[0].prompt], network.device))
    with network.autocast():
        network.run(survey.pack.tokens, survey.pack.positions, survey)
    network.kv_bytes_per_token = survey.kv_bytes_per_token
    if [layer.index for layer in survey.layers] != list(range(config.num_hidden_layers)):
        return "not every layer attends through transformers' attention interface"
    slides = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if slides and not any(layer.window for layer in survey.layers):
        return "its sliding window is applied only through a mask"
    return None


def _mismatch(packed: Tensor, stock: Tensor, network: Network) -> str | None:
    tolerance = 1e-4 if network.dtype == torch.float32 else 5e-2
    gap = (packed - stock).float().abs().mean() / stock.float().abs().mean().clamp(min=1.0)
    return None if gap <= tolerance else f"its packed outputs differ from stock ones by {gap:.2g}"


@dataclass
class _Survey:
    """A layout that notes what each layer asks of it."""

    pack: Pack
    layers: list[Layer] = field(default_factory=list)
    kv_bytes_per_token: int = 0

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append(layer)
        self.kv_bytes_per_token += key[:, 0].nbytes + value[:, 0].nbytes
        return self.pack.attend(layer, query, key, value)

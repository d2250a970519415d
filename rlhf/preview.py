"""`rlhf data --model`: the text that a trainer would give the model, and the spans of it that are in the loss."""

from collections.abc import Iterator
from typing import Any

from rlhf.config import PreviewConfig
from rlhf.data.example import Example
from rlhf.data.intake import read_examples
from rlhf.data.sources import DataSource
from rlhf.data.table import Table
from rlhf.group import Continuation, Tokens
from rlhf.model import views
from rlhf.model.chat import Codec
from rlhf.model.coverage import cover
from rlhf.model.loading import Pretrained
from rlhf.model.scorer import reward_codec

_VIEWS = {"sft": views.SFT, "dpo": views.DPO, "reward": views.SCORING, "grpo": views.ROLLOUT, "ppo": views.ROLLOUT}

Line = dict[str, Any]


def rendered_rows(config: PreviewConfig, data: DataSource | None = None) -> Iterator[Line]:
    """All rows are read first, as the choice of template depends on every one of them."""
    view, pretrained = _VIEWS[config.trainer or "sft"], Pretrained(config.model, config.trust_remote_code)
    table = Table.of(read_examples(config, view.kind, data))
    codec, (table,) = cover(Codec.of(config, pretrained), view, table)
    if view is views.SCORING:
        codec = reward_codec(codec, pretrained)
    for example in table.select(slice(config.limit)):
        yield from _lines(codec, view, example)


def _lines(codec: Codec, view: views.View, example: Example) -> Iterator[Line]:
    sides = ("chosen", "rejected")
    if view is views.ROLLOUT:
        opening = codec.opening(example)
        yield _line(codec, codec.encode(opening.text, opening.raw), [])
    elif view is views.SCORING:
        for side, reply in zip(sides, example.replies, strict=True):
            yield _line(codec, codec.scored_text(example, reply), []) | {"side": side}
    elif view is views.DPO:
        for side, turns in zip(sides, views.turns_by_reply(codec, example), strict=True):
            yield from (line | {"side": side} for line in _joined(codec, list(map(codec.continuation, turns))))
    else:
        yield from _joined(codec, views.demonstration(codec, example))


def _joined(codec: Codec, turns: list[Continuation]) -> Iterator[Line]:
    """Turns make one sequence, unless the template rewrites an earlier one, as it does to hide past reasoning."""
    spans = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        spans.append(turn)
        whole = turn.prompt + turn.tokens
        if following is None or following.prompt[: len(whole)] != whole:
            yield _line(codec, whole, spans)
            spans = []


def _line(codec: Codec, tokens: Tokens, trained: list[Continuation]) -> Line:
    def span(turn: Continuation) -> str:
        """Decoded in place, since some tokenizers drop a leading space from a text of its own."""
        prompt, whole = (codec.decode(each, special=True) for each in (turn.prompt, turn.prompt + turn.tokens))
        return whole[len(prompt) :] if whole.startswith(prompt) else codec.decode(turn.tokens, special=True)

    return {"text": codec.decode(tokens, special=True), "trained": list(map(span, trained)), "tokens": len(tokens)}

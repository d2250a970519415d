"""`rlhf data --model`: the text that a trainer would give the model, and the spans of it that are in the loss."""

from collections.abc import Iterator
from typing import Any

from rlhf.config import PreviewConfig
from rlhf.data.example import Example
from rlhf.data.intake import read_examples
from rlhf.data.sources import DataSource
from rlhf.data.table import ExampleTable
from rlhf.model.chat import views
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.loading import Pretrained
from rlhf.model.scorer import reward_chat_format
from rlhf.types import Continuation, Tokens

_VIEWS = {"sft": views.SFT, "dpo": views.DPO, "reward": views.SCORING, "grpo": views.ROLLOUT, "ppo": views.ROLLOUT}

Line = dict[str, Any]


def rendered_rows(config: PreviewConfig, data: DataSource | None = None) -> Iterator[Line]:
    """All rows are read first, as the choice of template depends on every one of them."""
    view, pretrained = _VIEWS[config.trainer or "sft"], Pretrained(config.model, config.trust_remote_code)
    table = ExampleTable.of(read_examples(config, view.kind, data))
    chat_format, (table,) = cover(ChatFormat.of(config, pretrained), view, table)
    if view is views.SCORING:
        chat_format = reward_chat_format(chat_format, pretrained)
    for example in table.select(slice(config.limit)):
        yield from _lines(chat_format, view, example)


def _lines(chat_format: ChatFormat, view: views.View, example: Example) -> Iterator[Line]:
    sides = ("chosen", "rejected")
    if view is views.ROLLOUT:
        opening = chat_format.opening(example)
        yield _line(chat_format, chat_format.encode(opening.text, opening.raw), [])
    elif view is views.SCORING:
        for side, reply in zip(sides, example.replies, strict=True):
            yield _line(chat_format, chat_format.scored_text(example, reply), []) | {"side": side}
    elif view is views.DPO:
        for side, turns in zip(sides, views.turns_by_reply(chat_format, example), strict=True):
            yield from (
                line | {"side": side} for line in _joined(chat_format, list(map(chat_format.continuation, turns)))
            )
    else:
        yield from _joined(chat_format, views.demonstration(chat_format, example))


def _joined(chat_format: ChatFormat, turns: list[Continuation]) -> Iterator[Line]:
    """Turns make one sequence, unless the template rewrites an earlier one, as it does to hide past reasoning."""
    spans = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        spans.append(turn)
        whole = turn.prompt + turn.tokens
        if following is None or following.prompt[: len(whole)] != whole:
            yield _line(chat_format, whole, spans)
            spans = []


def _line(chat_format: ChatFormat, tokens: Tokens, trained: list[Continuation]) -> Line:
    def span(turn: Continuation) -> str:
        """Decoded in place, since some tokenizers drop a leading space from a text of its own."""
        prompt, whole = (chat_format.decode(each, special=True) for each in (turn.prompt, turn.prompt + turn.tokens))
        return whole[len(prompt) :] if whole.startswith(prompt) else chat_format.decode(turn.tokens, special=True)

    return {
        "text": chat_format.decode(tokens, special=True),
        "trained": list(map(span, trained)),
        "tokens": len(tokens),
    }

"""The tokens of an episode. Sampled ids are only ever appended to, since rendering them again would change them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from rlhf.data.example import Example, Message, assistant
from rlhf.model.chat.format import TAG_OR_CHARACTER, ChatFormat
from rlhf.types import Completion, Tokens, shared_length

_MARKER = "TANDEM-TURN"
# Unicode sets this aside for a program's own use. Text is tokenised in pieces that are split at it.
_BREAK = "\ufdd0"


@dataclass(frozen=True)
class TurnFormat:
    chat_format: ChatFormat
    stops: Collection[int]

    def as_text(self, text: str) -> str:
        """Mark text from a tool or an environment, so that it cannot spell a control token such as an end of turn."""
        return self.chat_format.without_control_tokens(text, _BREAK)

    def opening(self, example: Example) -> Tokens:
        opening = self.chat_format.opening(example)
        first, _, rest = opening.text.partition(_BREAK)
        return self.chat_format.encode(first, opening.raw) + self._encode(rest)

    def after(self, turn: Completion, example: Example, responses: list[Message]) -> Tokens:
        """All that comes between a turn and the next: the end of the one, the responses, and the other's opening."""
        responses = [each | {name: self.as_text(each[name]) for name in each.keys() - {"role"}} for each in responses]
        if not self.chat_format.is_chat:  # In paragraphs, as any conversation is without a template.
            return self._encode(f"\n\nUser: {responses[0]['content']}\n\nAssistant:")
        closing, text = self._around_end_of_turn(example, responses)
        sampled = self.chat_format.decode(turn.tokens[-1:], special=True)
        expected = next((stop for stop in self._stop_texts if closing.endswith(stop)), sampled)
        if not turn.finished:
            text = closing + text
        else:  # It may have stopped with another token than the template's, or, as GLM does, with the next speaker's.
            text = text.removeprefix(sampled) if expected == sampled else expected + text
        # After a control token, as it will be, since some tokenizers treat the very start of a text differently.
        anchor = sampled if self.chat_format.control_token.match(sampled) else self.chat_format.tokenizer.eos_token
        return self._encode(anchor + text)[len(self._encode(anchor)) :]

    def _around_end_of_turn(self, example: Example, responses: list[Message]) -> tuple[str, str]:
        """From a stand-in for the turn: what the model itself would end it with, and what the template adds."""
        calls = [
            {"type": "function", "id": each["tool_call_id"], "function": {"name": each["name"], "arguments": {}}}
            for each in responses
            if each["role"] == "tool"
        ]
        if calls:
            calls[-1]["function"]["arguments"] = {"last": _MARKER}
        turn = assistant("") | {"tool_calls": calls} if calls else assistant(_MARKER)
        asked = replace(example, prompt=[{"role": "user", "content": "?"}], prefilled=False, conversational=True)
        alone, followed = (
            TAG_OR_CHARACTER.findall(each.text.partition(_MARKER)[2])
            for each in (
                self.chat_format.conversation(asked, [turn]),
                self.chat_format.opening(replace(asked, prompt=[*asked.prompt, turn, *responses])),
            )
        )
        shared, whole = "".join(alone[: shared_length(alone, followed)]), "".join(followed)
        end = min((shared.index(stop) + len(stop) for stop in self._stop_texts if stop in shared), default=len(shared))
        return whole[:end], whole[end:]

    def _encode(self, text: str) -> Tokens:
        return [token for piece in text.split(_BREAK) for token in self.chat_format.encode(piece, raw=False)]

    @cached_property
    def _stop_texts(self) -> list[str]:
        texts = (self.chat_format.decode([token], special=True) for token in sorted(self.stops))
        return [text for text in texts if self.chat_format.control_token.match(text)]

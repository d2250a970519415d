"""Between text and token ids. Every trainer, reward model and rollout encodes through here."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from classic.runtime.config import flag
from classic.runtime.errors import UserError
from classic.runtime.terminal import say
from rlhf.config import ModelConfig
from rlhf.data.example import Example, Message
from rlhf.group import Continuation, Tokens, shared_length
from rlhf.model.loading import Pretrained

_STAND_IN = "TANDEM-REPLY"


@dataclass(frozen=True)
class Codec:
    """A tokenizer, with the model's chat template where it has one."""

    tokenizer: PreTrainedTokenizerBase
    raw_text: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, config: ModelConfig, pretrained: Pretrained, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> "Codec":
        for name, unset in {"raw_text": False, "template_kwargs": "{}", "prompt_suffix": ""}.items():
            if (was := pretrained.run_settings.get(name, unset)) not in (unset, getattr(config, name, unset)):
                say(f"{pretrained.source} was trained with {flag(name)} {was!r}, and is being used without.")
        return cls(tokenizer or pretrained.tokenizer(), config.raw_text, config.parsed_template_kwargs)

    @property
    def is_chat(self) -> bool:
        return bool(self.tokenizer.chat_template) and not self.raw_text

    def render(self, prompt: list[Message], reply: str | None, place: str) -> str:
        """A conversation as the model reads it. With no reply, it is left open for one."""
        if not self.is_chat:
            if len(prompt) == 1:
                return prompt[0]["content"] + (reply or "")
            turns = [f"{message['role'].title()}: {message['content']}" for message in prompt]
            return "\n\n".join([*turns, "Assistant:" if reply is None else f"Assistant: {reply.removeprefix(' ')}"])
        text = self._apply_template(prompt, reply, place)
        if reply and "".join(reply.split()) not in "".join(text.split()):
            # Some templates leave out a reply's reasoning, which is the very thing to be learned or scored.
            return self._apply_template(prompt, _STAND_IN, place).replace(_STAND_IN, reply)
        return text

    def _apply_template(self, prompt: list[Message], reply: str | None, place: str) -> str:
        messages = prompt if reply is None else [*prompt, {"role": "assistant", "content": reply}]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=reply is None, **self.template_kwargs
            )
        except TemplateError as error:
            raise UserError(f"{place}: the model's chat template refuses this row: {error}") from None

    def end_of_turn(self) -> int | None:
        """The special token that the template closes a reply with. A base model's stop ids may lack it."""
        if not self.is_chat:
            return None
        closing = self.tokenizer.encode(self._closing(), add_special_tokens=False)
        added = self.tokenizer.added_tokens_decoder
        return next((token for token in closing if token in added and added[token].special), None)

    def ending_with_the_turn(self) -> "Codec":
        """For a new reward model, which is read at its last token that is not the pad: make that the end of turn.

        Templates often put a newline after it, where the last layer is busy with the next speaker's name and
        says much less about the reply. The change is in the tokenizer, so stock transformers follows it too.
        """
        if (end_of_turn := self.end_of_turn()) is None:
            return self
        tokenizer = copy.deepcopy(self.tokenizer)
        if self._closing() != self._closing().rstrip():
            original = tokenizer.get_chat_template().removesuffix("\n")  # as Jinja does with a whole template
            tokenizer.chat_template = "{% set text %}" + original + "{% endset %}{{ text.rstrip() }}"
        if tokenizer.pad_token_id in (None, end_of_turn):
            spare = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
            pad = next((index for index in spare if index != end_of_turn), end_of_turn)
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        return replace(self, tokenizer=tokenizer)

    def _closing(self) -> str:
        """What the template writes after a reply."""
        chat = self.render([{"role": "user", "content": "Hello"}], _STAND_IN, "A one-turn chat")
        return chat.rpartition(_STAND_IN)[2]

    def encode(self, text: str) -> Tokens:
        """Token ids with one BOS: the chat template's own, or for plain text the tokenizer's."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens if self.is_chat or tokens[:1] == self._bos else self._bos + tokens

    def reply(self, tokens: Tokens, finished: bool) -> str:
        """The text of sampled tokens, without the stop token that ends a finished reply."""
        return self.tokenizer.decode(
            tokens[: len(tokens) - finished], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def prompt(self, example: Example, context_length: int) -> Tokens:
        """For a rollout."""
        tokens = self.encode(self.render(example.prompt, None, example.place))
        if len(tokens) >= context_length:
            raise UserError(
                f"{example.place}: the prompt has {len(tokens):,} tokens, which leaves no room to answer in "
                f"the model's context of {context_length:,}. Shorten or remove it."
            )
        return tokens

    def continuation(self, prompt: list[Message], reply: str, place: str) -> Continuation:
        """For SFT and DPO: the reply's tokens, with the end of its turn, after the prompt's."""
        opening, whole = (self.encode(self.render(prompt, each, place)) for each in (None, reply))
        if not self.is_chat and whole[-1:] != [self.tokenizer.eos_token_id]:
            whole.append(self.tokenizer.eos_token_id)
        # A token that spans the join is the reply's. Where there is no prompt, a stop token stands in.
        split = min(shared_length(opening, whole), len(whole) - 1)
        return Continuation(whole[:split] or [self.tokenizer.eos_token_id], whole[split:])

    def scored_text(self, example: Example, reply: str) -> Tokens:
        """For a reward model: what `apply_chat_template`, or the tokenizer on prompt + reply, gives."""
        text = self.render(example.prompt, reply, example.place)
        if self.is_chat or (self._bos and text.startswith(self.tokenizer.bos_token)):
            return self.encode(text)
        return self.tokenizer.encode(text, verbose=False) or [self.tokenizer.eos_token_id]

    @cached_property
    def _bos(self) -> Tokens:
        bos = [self.tokenizer.bos_token_id]
        return bos if self.tokenizer.encode("a")[:1] == bos else []


def which_fit(examples: Iterable[Example], length_of: Callable[[Example], int], limit: int) -> Iterator[bool]:
    """Whether each example has at most `limit` tokens. A token is at least a byte, so few need tokenising."""
    # The length of one example bounds what the template adds to any other with the same roles.
    overheads: dict[tuple[str, ...], int] = {}
    for example in examples:
        roles = tuple(message["role"] for message in example.prompt)
        if roles not in overheads:
            overheads[roles] = length_of(example)
        size = sum(len(message["content"].encode()) for message in example.prompt)
        size += max((len(reply.encode()) for reply in example.replies), default=0)
        yield size + overheads[roles] <= limit or length_of(example) <= limit


def check_prompts_fit(examples: Iterable[Example], codec: Codec, context_length: int) -> None:
    """`codec.prompt` refuses a prompt that is too long, and that is better found now than hours in."""
    all(which_fit(examples, lambda each: len(codec.prompt(each, context_length)), context_length - 1))

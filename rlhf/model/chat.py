"""Between text and token ids. Every trainer, reward model and rollout encodes through here."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from classic.runtime.errors import UserError
from rlhf.data.example import Example, Message
from rlhf.group import Tokens


@dataclass(frozen=True)
class Codec:
    """A tokenizer, with the model's chat template where it has one."""

    tokenizer: PreTrainedTokenizerBase
    raw_text: bool = False

    @property
    def is_chat(self) -> bool:
        return bool(self.tokenizer.chat_template) and not self.raw_text

    def render(self, messages: list[Message], place: str, *, open_reply: bool) -> str:
        """A conversation as the model reads it; with `open_reply`, ready for the assistant to answer."""
        if self.is_chat:
            try:
                return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_reply)
            except TemplateError as error:
                raise UserError(f"{place}: the model's chat template refuses this row: {error}") from None
        return "\n\n".join(message["content"] for message in messages)

    def encode(self, text: str) -> Tokens:
        """Token ids that begin with exactly one BOS, if the tokenizer uses one."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if self._bos and tokens[:1] != self._bos:
            return self._bos + tokens
        # With no prompt at all, something must still predict the first token.
        return tokens or [self.tokenizer.eos_token_id]

    def prompt(self, example: Example, context_length: int) -> Tokens:
        tokens = self.encode(self.render(example.prompt, example.place, open_reply=True))
        if len(tokens) >= context_length:
            raise UserError(
                f"{example.place}: the prompt has {len(tokens):,} tokens, which leaves no room to answer in "
                f"the model's context of {context_length:,}. Shorten or remove it."
            )
        return tokens

    def check_prompts(self, examples: Iterable[Example], context_length: int) -> None:
        """Refuse a prompt that cannot be used now, and not hours into a run."""
        # A token is at least a byte, so most prompts need no tokenising to be known to fit.
        overheads: dict[tuple[str, ...], int] = {}
        for example in examples:
            roles = tuple(message["role"] for message in example.prompt)
            if roles not in overheads:
                overheads[roles] = len(self.prompt(example, context_length))
            size = sum(len(message["content"].encode()) for message in example.prompt)
            if size + overheads[roles] >= context_length:
                self.prompt(example, context_length)

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @cached_property
    def _bos(self) -> Tokens:
        bos = [self.tokenizer.bos_token_id]
        return bos if self.tokenizer.encode("a")[:1] == bos else []

"""From sampled tokens back to the assistant's message."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import say
from rlhf.data.example import Example, Message, assistant
from rlhf.model.chat.format import ChatFormat
from rlhf.types import Completion


@dataclass(frozen=True)
class ReplyReader:
    chat_format: ChatFormat

    def message(self, completion: Completion) -> Message:
        """Its content is all of the sampled text, unless the model writes in channels, as gpt-oss does."""
        prompt, tokens = completion.prompt, completion.tokens
        if self._channel_parser:
            from trl.chat_template_utils import parse_response

            nothing = [self.chat_format.tokenizer.eos_token_id]
            prefill, whole = (parse_response(self._channel_parser, each, prefix=prompt) for each in (nothing, tokens))
            return assistant("") | whole | {"content": whole["content"].removeprefix(prefill["content"])}
        return assistant(self.chat_format.decode(tokens[: len(tokens) - completion.finished]))

    @cached_property
    def _channel_parser(self) -> PreTrainedTokenizerBase | None:
        """Needed where leaving out the special tokens would leave a channel's name in the text: `finalYes`."""
        if not self.chat_format.is_chat or not self._leaves_words_behind():
            return None
        from trl.chat_template_utils import add_response_schema

        tokenizer = copy.copy(self.chat_format.tokenizer)
        if getattr(tokenizer, "response_template", None) is None:
            with suppress(ValueError):
                add_response_schema(tokenizer)
        if getattr(tokenizer, "response_template", None) is None:
            say("The tokenizer has no response template, so replies keep the words that the chat template adds.")
            return None
        return tokenizer

    def _leaves_words_behind(self) -> bool:
        question = Example("", [{"role": "user", "content": "?"}])
        for message in (assistant("1"), assistant("1") | {"reasoning_content": "2"}):
            with suppress(UserError):
                tokens = self.chat_format.continuation(self.chat_format.turn(question, message)).tokens
                if re.search("[a-z]", re.sub(r"<[^<>]*>|\[[^\[\]]*\]", "", self.chat_format.decode(tokens))):
                    return True
        return False

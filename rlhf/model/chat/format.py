"""Between messages and token ids. Every trainer, reward model and rollout encodes through here."""

import copy
import datetime
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from classic.runtime.config import check_not_redacted, flag
from classic.runtime.errors import UserError, first_line
from classic.runtime.logging.terminal import note
from classic.runtime.run.resuming import earlier_record
from rlhf.config import ModelConfig
from rlhf.data.example import REASONING_FIELDS, Example, Message, assistant, reasoning_of, text_of
from rlhf.model.loading import Pretrained
from rlhf.types import Continuation, Tokens, shared_length

_STAND_IN = "TANDEM-REPLY"
_GREETING = Example("A one-turn chat", [{"role": "user", "content": "TANDEM-PROMPT"}], conversational=True)
_SECOND_TURN = replace(_GREETING, prompt=[*_GREETING.prompt, assistant(_STAND_IN), *_GREETING.prompt])
_CALL = {"type": "function", "id": "123456789", "function": {"name": "add", "arguments": {"a": 1}}}
TAG_OR_CHARACTER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|.", re.DOTALL)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# These would be taken by `apply_chat_template` itself, and change what is rendered or how it is returned.
_NOT_FOR_THE_TEMPLATE = {"chat_template", "conversation", "messages", "tokenize"}
_NOT_FOR_THE_TEMPLATE |= {"add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"}


@dataclass(frozen=True)
class RenderedTurn:
    """A text that the model reads. The loss is on what follows `prompt`."""

    prompt: str
    text: str
    raw: bool
    """Whether it was made without the chat template, and so still needs the tokenizer's BOS."""
    repairs: int = 0
    """In how many ways it differs from what the template gave, which would have taught the wrong thing."""


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer, with the model's chat template where it has one."""

    tokenizer: PreTrainedTokenizerBase
    raw_text: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: datetime.date = field(default_factory=datetime.date.today)
    """What a template that writes the date is told, so that a prompt does not change at midnight."""
    text_pair: bool = False
    """Whether a reward model takes the prompt and the reply as two texts, as a cross-encoder does."""

    @classmethod
    def of(
        cls, config: ModelConfig, pretrained: Pretrained, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> "ChatFormat":
        config = with_format_of(pretrained, config)
        tokenizer = tokenizer or pretrained.tokenizer()
        chat_format = cls(tokenizer, config.raw_text, config.parsed_template_kwargs, date_of_run(config))
        return chat_format.with_template(_template_in(config.chat_template)) if config.chat_template else chat_format

    def with_template(self, template: str | dict[str, str]) -> "ChatFormat":
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        return replace(self, tokenizer=tokenizer)

    def with_edited_template(self, edit: Callable[[str], str]) -> "ChatFormat":
        """Some tokenizers have several templates, by name."""
        own = self.tokenizer.chat_template
        return self.with_template(
            {name: edit(each) for name, each in own.items()} if isinstance(own, dict) else edit(own)
        )

    @property
    def is_chat(self) -> bool:
        return bool(self.tokenizer.chat_template) and not self.raw_text

    @property
    def writes_the_date(self) -> bool:
        return self.is_chat and "strftime_now" in str(self.tokenizer.chat_template)

    @cached_property
    def dated(self) -> "ChatFormat":
        """With the date written into its template, in place of each call for today's."""
        if not self.writes_the_date:
            return self
        return self.with_edited_template(partial(_TODAY.sub, lambda call: repr(self.date.strftime(call[2]))))

    def opening(self, example: Example) -> RenderedTurn:
        """The prompt, left open for a reply."""
        raw = not self.is_chat or self.is_formatted(example)
        if raw:
            text = _plain_text(example, None)
        elif example.prefilled and "<think>" in example.prompt[-1]["content"].rpartition("</think>")[2]:
            text = self._with_thinking_begun(example)
        else:
            text = self._apply_template(example, None)
        return RenderedTurn(text, text, raw)

    def _with_thinking_begun(self, example: Example) -> str:
        """Templates would take a prefill whose reasoning is not closed for an answer, and put a block before it."""
        *earlier, start = example.prompt
        prompt = self._apply_template(replace(example, prompt=earlier, prefilled=False), None)
        if prompt.rstrip().endswith("</think>"):
            raise UserError(f"{example.place}: the reply has reasoning, but the chat template has thinking turned off.")
        is_begun = prompt.rstrip().endswith("<think>")
        return prompt + (start["content"].removeprefix("<think>").lstrip("\n") if is_begun else start["content"])

    def conversation(self, example: Example, reply: list[Message]) -> RenderedTurn:
        """The prompt and a reply, as a reward model reads them."""
        if not self.is_chat or self.is_formatted(example):
            text = _plain_text(example, reply)
            if self.is_chat and not text.rstrip().endswith(self.closing.strip()):
                text += self.closing
            return RenderedTurn(text, text, raw=True)
        text, said = self._apply_template(example, reply), reply[-1]["content"]
        if is_cut := "</think>" in said and "".join(said.split()) not in "".join(text.split()):
            # Some templates leave out a reply's reasoning, which is the very thing to be learned or scored.
            text = self._apply_template(example, [*reply[:-1], reply[-1] | {"content": _STAND_IN}])
            text = text.replace(_STAND_IN, said)
        return RenderedTurn(text, text, raw=False, repairs=is_cut)

    def turn(self, example: Example, message: Message) -> RenderedTurn:
        """For SFT and DPO: the prompt that a rollout would get, then the message, and then a stop token."""
        chat_format = replace(self, raw_text=True) if example.is_running_text else self
        prompt, whole = chat_format.opening(example).text, chat_format.conversation(example, [message])
        text, stops = whole.text, tuple(self.stop_tokens)
        if whole.raw:
            return RenderedTurn(
                prompt, text if text.rstrip().endswith(stops) else text + self.tokenizer.eos_token, raw=True
            )
        if starts_wrongly := not text.startswith(prompt):
            text = prompt + self._reply_to_follow(prompt, example, message)
        ends = [text.rindex(stop) + len(stop) for stop in stops if stop in text[len(prompt) :]]
        if not ends:
            text += self.tokenizer.eos_token
        elif text[max(ends) :].strip():  # Some templates always open the next turn.
            text = text[: max(ends)]
        return RenderedTurn(prompt, text, raw=False, repairs=whole.repairs + starts_wrongly + (not ends))

    def _reply_to_follow(self, prompt: str, example: Example, message: Message) -> str:
        """The message's text, for a template whose finished conversations do not start with its own prompts.

        DeepSeek-R1's prompts end in `<think>`, for example, and its finished turns do not have it.
        """
        if example.prefilled:
            return message["content"] + self.closing
        *earlier, last = example.prompt
        marked = replace(example, prompt=[*earlier, last | {"content": last["content"] + "TANDEM-END"}])
        asked, answered = (
            TAG_OR_CHARACTER.findall(each.text.rpartition("TANDEM-END")[2])
            for each in (self.opening(marked), self.conversation(marked, [message]))
        )
        shared = shared_length(asked, answered)
        only_in_prompt, reply = "".join(asked[shared:]), "".join(answered[shared:])
        if prompt.rstrip().endswith("<think>"):
            return (
                reply.lstrip().removeprefix("<think>").lstrip("\n") if "</think>" in reply else f"\n</think>\n\n{reply}"
            )
        if only_in_prompt.strip() and "</think>" in text_of([message]):
            raise UserError(f"{example.place}: the reply has reasoning, but the chat template has thinking turned off.")
        return reply

    def _apply_template(self, example: Example, reply: list[Message] | None) -> str:
        messages = example.prompt if reply is None else example.answered(reply)
        arguments = self.template_kwargs | example.template_kwargs
        if reserved := arguments.keys() & _NOT_FOR_THE_TEMPLATE:
            raise UserError(f"{example.place}: {min(reserved)!r} cannot be an argument of the chat template.")
        try:
            return self.dated.tokenizer.apply_chat_template(
                [_with_every_name_for_reasoning(message) for message in messages],
                tokenize=False,
                add_generation_prompt=reply is None and not example.prefilled,
                continue_final_message=reply is None and example.prefilled,
                **arguments,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{example.place}: the chat template refuses this row: {first_line(error)}") from None

    def is_formatted(self, example: Example) -> bool:
        """Whether a prompt given as text has been through the chat template already."""
        text = example.prompt[-1]["content"].lstrip()
        if example.conversational or not text.startswith(("<", "[")):
            return False
        before, _, after = self.opening(_GREETING).text.partition("TANDEM-PROMPT")
        if not text.startswith(tuple(self._special_tokens_in(before))):
            return False
        formatted = any(token in text for token in self._special_tokens_in(after))
        if formatted and (len(example.prompt) > 1 or example.template_kwargs or example.suffix):
            raise UserError(
                f"{example.place}: the prompt is formatted already, so no system prompt, tools or suffix can be added."
            )
        return formatted

    @cached_property
    def closing(self) -> str:
        """What the template writes after a reply."""
        return self._apply_template(_GREETING, [assistant(_STAND_IN)]).rpartition(_STAND_IN)[2]

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that the template closes a reply with. A base model's stop ids may lack it."""
        if not self.is_chat or not (tokens := self._special_tokens_in(self.closing)):
            return None
        if len(tokens) > 1 and "".join(tokens) == self.closing.strip():
            # They may close the message, then the turn, and then the whole conversation.
            between_turns = self.opening(_SECOND_TURN).text.rpartition(_STAND_IN)[2]
            return next(filter(between_turns.__contains__, reversed(tokens)), tokens[0])
        return tokens[0]

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a reply. Some templates end a tool call with another one than an answer."""
        stops = [self.tokenizer.eos_token, self.end_of_turn]
        if self.end_of_turn:
            try:
                call = self._apply_template(_GREETING, [assistant("") | {"tool_calls": [_CALL]}])
            except UserError:
                call = ""
            after_call = call.rpartition("add")[2].rstrip() if "add" in call else ""
            if set(ending := self._special_tokens_in(after_call)).isdisjoint(stops):
                stops += [token for token in ending[-1:] if after_call.endswith(token)]
        return list(dict.fromkeys(filter(None, stops)))

    def _special_tokens_in(self, text: str) -> list[str]:
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return [self._special_tokens[token] for token in tokens if token in self._special_tokens]

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def control_token(self) -> re.Pattern[str]:
        """Matches the first character of any. Qwen's `</tool_response>` is one, though it is not marked as special."""
        added = self.tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added if token.special or token.content.startswith(("<", "["))]
        return re.compile(f"(?={'|'.join(map(re.escape, tags)) or '(?!)'}).", re.DOTALL)

    def without_control_tokens(self, text: str, mark: str = "\N{ZERO WIDTH SPACE}") -> str:
        """Put a mark inside each spelling of one."""
        return self.control_token.sub(lambda start: start[0] + mark, text)

    def encode(self, text: str, raw: bool) -> Tokens:
        """Token ids with one BOS: the chat template's own, or for raw text the tokenizer's."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._bos + tokens if raw and tokens[:1] != self._bos else tokens

    def decode(self, tokens: Tokens, *, special: bool = False) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def prompt(self, example: Example, context_length: int) -> Tokens:
        """For a rollout."""
        opening = self.opening(example)
        tokens = self.encode(opening.text, opening.raw)
        if len(tokens) >= context_length:
            raise UserError(
                f"{example.place}: the prompt has {len(tokens):,} tokens, which leaves no room to answer in "
                f"the model's context of {context_length:,}. Shorten or remove it."
            )
        return tokens

    def continuation(self, turn: RenderedTurn) -> Continuation:
        prompt, whole = self.encode(turn.prompt, turn.raw), self.encode(turn.text, turn.raw)
        # A token that spans the join is the reply's. Where there is no prompt, a stop token stands in.
        split = min(shared_length(prompt, whole), len(whole) - 1)
        return Continuation(whole[:split] or [self.tokenizer.eos_token_id], whole[split:])

    def scored_text(self, example: Example, reply: list[Message]) -> Tokens:
        """For a reward model: what `apply_chat_template`, or the tokenizer on the prompt and the reply, gives."""
        if self.text_pair:
            return self.tokenizer.encode(_plain_text(example, None), text_of(reply), verbose=False)
        whole = self.conversation(example, reply)
        if self.is_chat or (self._bos and whole.text.startswith(self.tokenizer.bos_token)):
            return self.encode(whole.text, whole.raw)
        return self.tokenizer.encode(whole.text, verbose=False) or [self.tokenizer.eos_token_id]

    @cached_property
    def _bos(self) -> Tokens:
        bos = [self.tokenizer.bos_token_id]
        return bos if self.tokenizer.encode("a")[:1] == bos else []


def _template_in(source: str) -> str | dict[str, str]:
    if (file := Path(source).expanduser()).is_file():
        return file.read_text("utf-8-sig")
    if not (template := Pretrained(source).tokenizer().chat_template):
        raise UserError(f"--chat-template {source}: that model has no chat template.")
    return template


def with_format_of[ConfigT: ModelConfig](pretrained: Pretrained, config: ConfigT, *others: str) -> ConfigT:
    """Fill in the settings that were not given, and that shape a prompt, with those that the model was trained with."""
    for name in ("raw_text", "template_kwargs", *others) if config.inherit_format else ():
        unset = getattr(type(config), name)
        if getattr(config, name) == unset != (was := pretrained.training_record.get(name, unset)):
            check_not_redacted(name, was)
            note(f"Using {flag(name)} {was!r}, as the model was trained with it. --no-inherit-format leaves it out.")
            config = replace(config, **{name: was})
    return config


def date_of_run(config: ModelConfig) -> datetime.date:
    """Today, or for a resumed run the date that its chat templates were first given."""
    recorded = earlier_record(config).get("setup", {}).get("template_date")
    return datetime.date.fromisoformat(recorded) if recorded else datetime.date.today()


def _plain_text(example: Example, reply: list[Message] | None) -> str:
    """A prompt followed directly by its reply, or else a paragraph for each message."""
    if len(example.prompt) - example.prefilled == 1 and len(reply or ()) < 2:
        return "".join(text_of([message]) for message in example.prompt + (reply or []))
    messages = example.prompt if reply is None else example.answered(reply)
    turns = [(message["role"].title(), text_of([message])) for message in messages]
    if reply is not None:
        turns[-1] = "Assistant", turns[-1][1].removeprefix(" ")
    paragraphs = [f"{speaker}: {text}" for speaker, text in turns]
    return "\n\n".join(paragraphs + ["Assistant:"] * (reply is None and not example.prefilled))


def _with_every_name_for_reasoning(message: Message) -> Message:
    reasoning = reasoning_of(message) if len(message) > 2 else ""
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message

"""Chat templates other than the model's own. Each is plain Jinja, so an export renders rows as training did."""

import copy
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from classic.runtime.errors import UserError
from rlhf.data.example import Example, text_of
from rlhf.model.chat.format import ChatFormat

# Each of these goes in front of a template, and changes the messages that the template then sees.
_SYSTEM_IN_FIRST_MESSAGE = """\
{%- if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' -%}
{%- set first = dict(messages[1], content=messages[0].content + '\\n\\n' + messages[1].content) -%}
{%- set messages = [first] + messages[2:] -%}
{%- endif -%}
"""
_THINKING_ON = """\
{%- set enable_thinking = enable_thinking | default(true) -%}
{%- set thinking = thinking | default(enable_thinking) -%}
"""
_REASONING_IN_CONTENT = """\
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- set reasoning = message.reasoning_content or message.thinking or message.reasoning -%}
{%- set thought = '<think>\\n' ~ reasoning ~ '\\n</think>\\n\\n' -%}
{%- set message = dict(message, content=thought ~ (message.content or '')) if reasoning else message -%}
{%- set rewritten.messages = rewritten.messages + [message] -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
"""
_CONTENT_AS_PARTS = """\
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
{%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}
{%- set rewritten.messages = rewritten.messages + [dict(message, content=parts)] -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
"""
_DEFAULT_SYSTEM = """\
{%- if messages[0].role != 'system' -%}
{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages -%}
{%- endif -%}
"""
_HELLO = Example("A one-turn chat", [{"role": "user", "content": "Hello"}], conversational=True)


class Alternative(NamedTuple):
    chat_format: ChatFormat
    description: str
    changes: int
    """How many preambles it has. Each makes the text less like what the model was trained on."""


def alternatives(chat_format: ChatFormat, examples: Iterable[Example], *, frozen: bool) -> Iterator[Alternative]:
    """Templates that may keep what the model's own leaves out of these examples, with the least changed first.

    A frozen model cannot learn a new format, so it is only given its system prompt in another place.
    """
    if not chat_format.is_chat:
        return
    messages = [message for each in examples for message in itertools.chain(each.prompt, *each.replies)]
    bases, preambles = {"the model's chat template": chat_format}, {}
    if any(message["role"] == "system" for message in messages):
        preambles["the system prompt at the start of the first message"] = _SYSTEM_IN_FIRST_MESSAGE
    if not frozen:
        bases |= _training_templates(chat_format)
        if "</think>" in text_of(messages):
            preambles |= {"thinking turned on": _THINKING_ON, "reasoning between <think> tags": _REASONING_IN_CONTENT}
        preambles["text passed as a content part"] = _CONTENT_AS_PARTS
    for count in range(len(preambles) + 1):
        for chosen, (description, base) in itertools.product(itertools.combinations(preambles, count), bases.items()):
            if chosen or base is not chat_format:
                edited = base.with_edited_template("".join(preambles[name] for name in chosen).__add__)
                yield Alternative(edited, description + (f" with {' and '.join(chosen)}" if chosen else ""), count)


def _training_templates(chat_format: ChatFormat) -> dict[str, ChatFormat]:
    from trl import chat_template_utils as trl  # Only now, as most runs need none of them.

    found = {}
    with suppress(ValueError):  # TRL does not know the model.
        if template := trl.get_training_chat_template(chat_format.tokenizer, require_prefix_preservation=False):
            found["TRL's training template for this model"] = chat_format.with_template(template)

    # A ChatML model that knows no tools, such as SmolLM2, can learn Qwen's way of writing them.
    with suppress(UserError):
        own = chat_format.opening(_HELLO).text
        template = trl.qwen3_instruct_2507_training_chat_template
        if system := re.match(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", own, re.DOTALL):
            template = _DEFAULT_SYSTEM.replace("SYSTEM", json.dumps(system[1], ensure_ascii=False)) + template
        if (borrowed := chat_format.with_template(template)).opening(_HELLO).text == own:
            found["TRL's ChatML training template"] = borrowed
    return found


def for_new_reward_model(chat_format: ChatFormat) -> ChatFormat:
    """A reward model is read at its last token that is not the pad, so make that the end of the turn.

    Templates often put a newline after it, where the last layer is busy with the next speaker's name and
    says much less about the reply. The change is in the tokenizer, so stock transformers follows it too.
    """
    if chat_format.end_of_turn is None:
        return chat_format
    if chat_format.closing != chat_format.closing.rstrip():
        chat_format = chat_format.with_edited_template(  # Jinja drops the last newline only of a whole template.
            lambda template: "{% set text %}" + template.removesuffix("\n") + "{% endset %}{{ text.rstrip() }}"
        )
    tokenizer = copy.deepcopy(chat_format.tokenizer)
    if tokenizer.pad_token in (None, chat_format.end_of_turn):
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        tokenizer.pad_token = next(
            (token for token in special if token != chat_format.end_of_turn), chat_format.end_of_turn
        )
    return replace(chat_format, tokenizer=tokenizer)

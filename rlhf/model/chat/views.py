"""What each trainer makes of an example: the texts that the model reads, and their tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from rlhf.data.example import Example, Kind, Message, is_trained
from rlhf.model.chat.format import ChatFormat, RenderedTurn
from rlhf.types import Continuation, Unit


@dataclass(frozen=True)
class View:
    kind: Kind
    turns: Callable[[ChatFormat, Example], list[RenderedTurn]]


def assistant_turns(
    chat_format: ChatFormat, example: Example, reply: list[Message], *, in_prompt_too: bool
) -> list[RenderedTurn]:
    """Each turn after the prompt that a rollout would have had for it. The pack joins them up again."""
    messages, replied_at = example.answered(reply), len(example.prompt) - example.prefilled
    turns = []
    for index in range(1 if in_prompt_too else replied_at, len(messages)):
        if not is_trained(messages[index]) and index < len(messages) - 1:
            continue
        if index == replied_at:
            turns.append(chat_format.turn(example, reply[0]))
        else:
            turns.append(chat_format.turn(replace(example, prompt=messages[:index], prefilled=False), messages[index]))
    return turns


def turns_by_reply(chat_format: ChatFormat, example: Example) -> list[list[RenderedTurn]]:
    return [assistant_turns(chat_format, example, reply, in_prompt_too=False) for reply in example.replies]


ROLLOUT = View("prompts", lambda chat_format, example: [chat_format.opening(example)])
SFT = View(
    "completions", lambda chat_format, each: assistant_turns(chat_format, each, each.replies[0], in_prompt_too=True)
)
DPO = View(
    "pairs", lambda chat_format, example: [turn for turns in turns_by_reply(chat_format, example) for turn in turns]
)
SCORING = View(
    "pairs", lambda chat_format, example: [chat_format.conversation(example, reply) for reply in example.replies]
)


def demonstration(chat_format: ChatFormat, example: Example) -> Unit:
    return [chat_format.continuation(turn) for turn in SFT.turns(chat_format, example)]


def scored_texts(chat_format: ChatFormat, example: Example) -> Unit:
    return [Continuation.after(chat_format.scored_text(example, reply)) for reply in example.replies]


def which_fit(examples: Iterable[Example], length_of: Callable[[Example], int], limit: int) -> Iterator[bool]:
    """Whether each example has at most `limit` tokens. A token is at least a byte, so few need tokenising."""
    # The length of one example bounds what the template adds to any other with the same roles and arguments.
    overheads: dict[tuple[object, ...], int] = {}
    for example in examples:
        conversations = [example.prompt + reply for reply in example.replies or ([],)]
        if any(len(message) > 2 for each in conversations for message in each):
            yield length_of(example) <= limit  # Calls can be written at any length.
            continue
        form = (hash(repr(example.template_kwargs)), *(message["role"] for each in conversations for message in each))
        if form not in overheads:
            overheads[form] = length_of(example)
        size = max(sum(len(message["content"].encode()) for message in each) for each in conversations)
        yield size + overheads[form] <= limit or length_of(example) <= limit


def check_prompts_fit(examples: Iterable[Example], chat_format: ChatFormat, context_length: int) -> None:
    """`chat_format.prompt` refuses a prompt that is too long, and that is better found now than hours in."""
    all(which_fit(examples, lambda each: len(chat_format.prompt(each, context_length)), context_length - 1))

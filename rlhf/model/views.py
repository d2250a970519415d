"""What each trainer makes of an example: the texts that the model reads, and their tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from rlhf.data.example import Example, Kind, Message, is_trained
from rlhf.group import Continuation, Unit
from rlhf.model.chat import Codec, Turn


@dataclass(frozen=True)
class View:
    kind: Kind
    turns: Callable[[Codec, Example], list[Turn]]


def assistant_turns(codec: Codec, example: Example, reply: list[Message], *, in_prompt_too: bool) -> list[Turn]:
    """Each turn after the prompt that a rollout would have had for it. The pack joins them up again."""
    messages, replied_at = example.answered(reply), len(example.prompt) - example.prefilled
    turns = []
    for index in range(1 if in_prompt_too else replied_at, len(messages)):
        if not is_trained(messages[index]) and index < len(messages) - 1:
            continue
        if index == replied_at:
            turns.append(codec.turn(example, reply[0]))
        else:
            turns.append(codec.turn(replace(example, prompt=messages[:index], prefilled=False), messages[index]))
    return turns


def turns_by_reply(codec: Codec, example: Example) -> list[list[Turn]]:
    return [assistant_turns(codec, example, reply, in_prompt_too=False) for reply in example.replies]


ROLLOUT = View("prompts", lambda codec, example: [codec.opening(example)])
SFT = View("completions", lambda codec, each: assistant_turns(codec, each, each.replies[0], in_prompt_too=True))
DPO = View("pairs", lambda codec, example: [turn for turns in turns_by_reply(codec, example) for turn in turns])
SCORING = View("pairs", lambda codec, example: [codec.conversation(example, reply) for reply in example.replies])


def demonstration(codec: Codec, example: Example) -> Unit:
    return [codec.continuation(turn) for turn in SFT.turns(codec, example)]


def scored_texts(codec: Codec, example: Example) -> Unit:
    return [Continuation.after(codec.scored_text(example, reply)) for reply in example.replies]


def which_fit(examples: Iterable[Example], length_of: Callable[[Example], int], limit: int) -> Iterator[bool]:
    """Whether each example has at most `limit` tokens. A token is at least a byte, so few need tokenising."""
    # The length of one example bounds what the template adds to any other with the same roles.
    overheads: dict[tuple[str, ...], int] = {}
    for example in examples:
        conversations = [example.prompt + reply for reply in example.replies or ([],)]
        if example.template_kwargs or any(len(message) > 2 for each in conversations for message in each):
            yield length_of(example) <= limit  # Tools and calls can be written at any length.
            continue
        roles = tuple(message["role"] for each in conversations for message in each)
        if roles not in overheads:
            overheads[roles] = length_of(example)
        size = max(sum(len(message["content"].encode()) for message in each) for each in conversations)
        yield size + overheads[roles] <= limit or length_of(example) <= limit


def check_prompts_fit(examples: Iterable[Example], codec: Codec, context_length: int) -> None:
    """`codec.prompt` refuses a prompt that is too long, and that is better found now than hours in."""
    all(which_fit(examples, lambda each: len(codec.prompt(each, context_length)), context_length - 1))

"""What comes between two turns, for every chat template that TRL ships, against `apply_chat_template`."""

import copy

import pytest
from trl import chat_template_utils as trl

from classic.runtime.errors import UserError
from rlhf.data.example import Example
from rlhf.data.table import ExampleTable
from rlhf.model.chat.calls import CONVERSATION_WITH_A_CALL, CallReader, MalformedCall
from rlhf.model.chat.coverage import cover
from rlhf.model.chat.format import ChatFormat
from rlhf.model.chat.turns import TurnFormat
from rlhf.model.chat.views import ROLLOUT
from rlhf.types import Completion
from tests.rlhf.templates import ANSWERED, ASKED, CALLED, RESULT, TEMPLATES, TOOLS, says, tokenizer_for


def turn_and_next_prompt(chat_format, example, message, response):
    """The turn is what SFT would teach the model to write."""
    stops = set(chat_format.tokenizer.convert_tokens_to_ids(chat_format.stop_tokens))
    taught = chat_format.continuation(chat_format.turn(example, message))
    end = next(place for place, token in enumerate(taught.tokens, 1) if token in stops)
    turn = Completion(taught.prompt, taught.tokens[:end], finished=True)
    between = TurnFormat(chat_format, stops).after(turn, example, [response])
    return turn, chat_format.decode(between, special=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_result_follows_a_call_as_the_template_writes_it(name):
    tokenizer = tokenizer_for(name)
    if not trl.supports_tool_calling(tokenizer):
        pytest.skip("It has no tools")
    if name.startswith("deepseekv3"):  # These show calls and results, but not the list of tools.
        with pytest.raises(UserError, match=r"leaves out the tools|refuses this row"):
            cover(ChatFormat(tokenizer), ROLLOUT, ExampleTable.of([CONVERSATION_WITH_A_CALL]))
        return
    chat_format, _ = cover(ChatFormat(tokenizer), ROLLOUT, ExampleTable.of([CONVERSATION_WITH_A_CALL]))
    tokenizer, example = chat_format.tokenizer, Example("", [ASKED], template_kwargs={"tools": TOOLS})
    turn, between = turn_and_next_prompt(chat_format, example, CALLED, RESULT)
    stock = tokenizer.apply_chat_template([ASKED, CALLED, RESULT], TOOLS, tokenize=False, add_generation_prompt=True)
    ours = chat_format.decode(turn.tokens, special=True) + between
    assert ours.partition("Zoban")[2].replace(tokenizer.eos_token, "") == stock.partition("Zoban")[2].replace(
        tokenizer.eos_token, ""
    )

    try:
        reader = CallReader(chat_format)
    except UserError:  # Such a model's own tokenizer has to bring a parser, for TRL too.
        with pytest.raises(ValueError, match="Unrecognized chat template"):
            trl.add_response_schema(copy.copy(tokenizer_for(name)))
        return
    (call,) = reader.message(turn, turn.prompt, TOOLS)["tool_calls"]
    assert call["function"] == CALLED["tool_calls"][0]["function"]
    answer, _ = turn_and_next_prompt(chat_format, example, ANSWERED, says("user", "Znext"))
    assert reader.message(answer, answer.prompt, TOOLS) is None


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_observation_follows_a_reply_as_the_template_writes_it(name):
    tokenizer, observation = tokenizer_for(name), says("user", "Znext")
    example = Example("", [ASKED], conversational=True)
    chat_format, _ = cover(ChatFormat(tokenizer), ROLLOUT, ExampleTable.of([example]))
    turn, between = turn_and_next_prompt(chat_format, example, ANSWERED, observation)
    stock = chat_format.tokenizer.apply_chat_template(
        [ASKED, ANSWERED, observation], tokenize=False, add_generation_prompt=True
    )
    # A model may end its turn with a token that the template does not keep in the history.
    assert between.endswith(stock.partition("Znext")[2])
    ours, expected = (
        each.partition("Zanswer")[2] for each in (chat_format.decode(turn.tokens, special=True) + between, stock)
    )
    assert expected in (ours, ours.replace(chat_format.decode(turn.tokens[-1:], special=True), "", 1))


def test_a_call_with_no_tag_is_told_from_an_answer():
    chat_format = ChatFormat(tokenizer_for("llama3_1"))
    prompt, reader = chat_format.prompt(Example("", [ASKED]), 9999), CallReader(chat_format)

    def read(text):
        return reader.message(Completion(prompt, chat_format.encode(text + "<|eot_id|>", False)), prompt, TOOLS)

    assert read('{"name":"tide","parameters":{"harbour":"Oban"}}')["tool_calls"][0]["function"]["name"] == "tide"
    assert read('The record is {"name": "Bob"}.') is None
    with pytest.raises(MalformedCall):
        read('{"name": "tide", "parameters": {"harb')

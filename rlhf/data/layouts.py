"""Other projects' layouts, rewritten as rows with the usual columns."""

from collections.abc import Iterator, Mapping
from typing import Any

from classic.runtime.errors import UserError
from rlhf.data.cells import is_blank, parsed
from rlhf.data.columns import Row
from rlhf.data.example import Kind, Message, assistant
from rlhf.data.rankings import as_number
from rlhf.data.tally import Tally


def usual_rows(row: Row, kind: Kind | None, tally: Tally) -> list[Row]:
    """One row, or for a tree of messages a row for each point where it branches."""
    if isinstance(row.get("prompt"), dict) and "replies" in row["prompt"]:
        return [row | branch for branch in _open_assistant(row["prompt"], [], kind or "pairs", tally)]
    for telltale, rewrite in _LAYOUTS.items():
        if telltale in row:
            row = dict(row)
            rewrite(row)
    return [row]


def _verl(row: Row) -> None:
    if isinstance(gold := row["reward_model"], Mapping) and "ground_truth" in gold:
        row.setdefault("answer", gold["ground_truth"])


def _openai_request(row: Row) -> None:
    """OpenAI's preference files keep the tools beside the messages, under `input`."""
    if isinstance(request := row["input"], Mapping) and "messages" in request:
        row |= {name: cell for name, cell in request.items() if name != "messages"} | {"input": request["messages"]}


def _gemini(row: Row) -> None:
    if isinstance(row["contents"], list) and "messages" not in row:
        system = row.pop("systemInstruction", None) or row.pop("system_instruction", None)
        system = system if isinstance(system, Mapping) or not system else {"content": system}
        opening = [{**system, "role": "system"}] if system else []
        row["messages"] = opening + row.pop("contents")


def _ms_swift(row: Row) -> None:
    """The conversation ends with the chosen reply."""
    if isinstance(messages := row.get("messages"), list) and row.keys().isdisjoint(("chosen", "chosen_response")):
        rejected = row.pop("rejected_response")
        row["chosen"] = row.pop("messages")
        row["rejected"] = messages[:-1] + (rejected if isinstance(rejected, list) else [assistant(rejected)])


def _help_steer(row: Row) -> None:
    """A preference below 0 is for the first reply, and one above 0 is for the second."""
    for *replies, column in (
        ("response1", "response2", "overall_preference"),
        ("response_1", "response_2", "preference_strength"),
    ):
        if row.keys() >= {*replies, column}:
            row["responses"] = [row.pop(name) for name in replies]
            row["scores"] = [0, as_number(row.pop(column), column)]
            if "prompt" not in row and "context" in row:
                row["prompt"] = row.pop("context")


def _kaggle_arena(row: Row) -> None:
    """Each cell lists the turns of one speaker, and each outcome has a column of its own."""
    if not row.keys() >= {"prompt", "response_a", "response_b", "winner_model_b"}:
        return
    a_won, b_won = (str(row.pop(f"winner_model_{side}")).lower() in ("1", "1.0", "true") for side in "ab")
    row.pop("winner_tie", None)
    row["winner"] = "tie" if a_won == b_won else "a" if a_won else "b"
    if not isinstance(questions := parsed(row["prompt"]), list) or not questions:
        return
    row["prompt"] = questions[0]
    for name in ("response_a", "response_b"):
        if not isinstance(answers := parsed(row[name]), list) or len(answers) != len(questions):
            raise UserError(f"{name!r} should list a reply to each of the {len(questions)} prompts.")
        turns = zip(({"role": "user", "content": text} for text in questions), map(assistant, answers), strict=True)
        row[name] = [message for turn in turns for message in turn][1:]


def _open_assistant(node: Mapping[str, Any], earlier: list[Message], kind: Kind, tally: Tally) -> Iterator[Row]:
    """The ranked replies to this message of the user's, and then to each one further down the tree."""
    prompt = [*earlier, {"role": "user", "content": node.get("text")}]
    replies = _children(node, tally)
    ranked = [reply for reply in replies if reply.get("rank") is not None]
    if len(ranked) > 1:
        yield {"prompt": prompt, "responses": [{"text": each.get("text"), "rank": each["rank"]} for each in ranked]}
        if unranked := len(replies) - len(ranked):
            tally.dropped["replies with no rank"] += unranked
    elif kind == "prompts":
        yield {"prompt": prompt}
    elif kind == "completions" and replies:
        yield from ({"prompt": prompt, "completion": reply.get("text")} for reply in replies)
    else:
        tally.dropped["prompts with too few replies"] += 1
    for reply in replies:
        # The best reply is trained on in its own row, and a worse one must not be imitated as history.
        history = [*prompt, assistant(reply.get("text")) | {"weight": 0}]  # type: ignore[arg-type]
        for follow_up in _children(reply, tally):
            yield from _open_assistant(follow_up, history, kind, tally)


def _children(node: Mapping[str, Any], tally: Tally) -> list[Mapping[str, Any]]:
    children = [] if is_blank(node.get("replies")) else node["replies"]
    if not isinstance(children, list) or not all(isinstance(child, Mapping) for child in children):
        raise UserError("'replies' should hold a list of messages, each with its 'text'.")
    if deleted := sum(bool(child.get("deleted")) for child in children):
        tally.dropped["deleted messages"] += deleted
    return [child for child in children if not child.get("deleted")]


_LAYOUTS = {
    "reward_model": _verl,
    "input": _openai_request,
    "contents": _gemini,
    "rejected_response": _ms_swift,
    "overall_preference": _help_steer,
    "preference_strength": _help_steer,
    "winner_model_a": _kaggle_arena,
}

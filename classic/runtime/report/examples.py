"""The rows behind a run's metrics: replies before and after, whole groups, and a reward model's mistakes."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from classic.runtime.logging.terminal import describe
from classic.runtime.report.charts import Chart, Series
from classic.runtime.report.runs import StoredRun
from classic.runtime.statistics import Calibration

_FIRST_ROWS, _MISTAKES, _MOST_DOTS = 4, 5, 400

Row = dict[str, Any]


class ShownReply(NamedTuple):
    label: str
    text: str


@dataclass(frozen=True)
class Exhibit:
    """A prompt with several replies."""

    title: str
    prompt: str
    replies: list[ShownReply]


@dataclass(frozen=True)
class Examples:
    replies: list[Exhibit]
    groups: list[Exhibit]
    mistakes: list[Exhibit]
    charts: list[Chart]

    @classmethod
    def of(cls, run: StoredRun) -> "Examples":
        before, after = (list(run.lines(f"evaluation/{moment}.jsonl")) for moment in ("before", "after"))
        pairs = [
            row for row in after if None not in (row.get("scores", {}).get(each) for each in ("chosen", "rejected"))
        ]
        both = list(zip(before, after, strict=False))
        is_scored = any("completion" in row and "finished" in row and "reward" in row for row in before[:1])
        return cls(
            (_scored_replies if is_scored else _plain_replies)(both),
            _groups(run),
            _mistakes(pairs),
            _score_charts(pairs),
        )


def _plain_replies(rows: Sequence[tuple[Row, Row]]) -> list[Exhibit]:
    written = [(old, new) for old, new in rows if "model_reply" in old and "model_reply" in new]
    return [
        Exhibit(
            f"Held-out prompt {number}",
            _text(old["prompt"]),
            [ShownReply("before", old["model_reply"]), ShownReply("after", new["model_reply"])],
        )
        for number, (old, new) in enumerate(written, 1)
    ]


def _scored_replies(rows: Sequence[tuple[Row, Row]]) -> list[Exhibit]:
    """The first few, which nobody picked, and the two extremes."""
    if not rows:
        return []
    changes = [0 if None in (old["reward"], new["reward"]) else new["reward"] - old["reward"] for old, new in rows]
    shown = {index: f"Held-out prompt {index + 1}" for index in range(min(_FIRST_ROWS, len(rows)))}
    if max(changes) > 0:
        shown[int(np.argmax(changes))] = "The largest gain"
    if min(changes) < 0:
        shown[int(np.argmin(changes))] = "The largest loss"
    return [
        Exhibit(
            title, _text(rows[index][0]["prompt"]), [_reply(rows[index][0], "before"), _reply(rows[index][1], "after")]
        )
        for index, title in shown.items()
    ]


def _groups(run: StoredRun) -> list[Exhibit]:
    """Those logged at the first step and at the last."""
    steps = (list(rows) for _, rows in groupby(run.lines("samples.jsonl"), lambda row: row["step"]))
    rows = [*next(steps, []), *(row for last in deque(steps, 1) for row in last)]
    exhibits = []
    for (step, _), members in groupby(rows, lambda row: (row["step"], row["group"])):
        group = sorted(members, key=lambda row: np.inf if row["reward"] is None else -row["reward"])
        rewards = " ".join("–" if row["reward"] is None else f"{row['reward']:.3g}" for row in group)
        exhibits.append(Exhibit(f"Step {step:,}: {rewards}", _text(group[0]["prompt"]), [_reply(row) for row in group]))
    return exhibits


def _mistakes(pairs: Sequence[Row]) -> list[Exhibit]:
    wrong = sorted((row for row in pairs if _lead(row) < 0), key=_lead)
    return [
        Exhibit(
            f"The rejected reply is ahead by {-_lead(row):.3g}",
            _text(row["prompt"]),
            [ShownReply(describe({side: row["scores"][side]}), _text(row[side])) for side in ("chosen", "rejected")],
        )
        for row in wrong[:_MISTAKES]
    ]


def _score_charts(pairs: Sequence[Row]) -> list[Chart]:
    if not pairs:
        return []
    scores = {side: np.array([row["scores"][side] for row in pairs]) for side in ("chosen", "rejected")}
    calibration, diagonal = Calibration.of(*scores.values()), np.array([0.5, 1.0])
    calibrated = [
        Series("model", 0, calibration.confidence, calibration.accuracy, "marked"),
        Series("perfect", 0, diagonal, diagonal, "guide"),
    ]
    note = f"Accuracy by confidence. Pairs per point: {', '.join(f'{n:.0f}' for n in calibration.pairs)}."
    by_length = [
        Series(
            side, colour, np.array([len(_text(row[side])) for row in pairs[:_MOST_DOTS]]), values[:_MOST_DOTS], "dots"
        )
        for colour, (side, values) in enumerate(scores.items())
    ]
    return [
        Chart("Calibration", "confidence", calibrated, note),
        Chart("Score against length", "characters", by_length),
    ]


def _lead(row: Row) -> float:
    return row["scores"]["chosen"] - row["scores"]["rejected"]


def _reply(row: Row, label: str = "") -> ShownReply:
    metrics = describe({name: row.get(name) for name in ("reward", "judge", "tokens")})
    return ShownReply(f"{label}  {metrics}{'' if row['finished'] else '  cut off'}".strip(), row["completion"])


def _text(messages: str | list[Row]) -> str:
    if isinstance(messages, str):
        return messages
    return "\n\n".join(f"{each['role']}: {_said(each)}" if len(messages) > 1 else _said(each) for each in messages)


def _said(message: Row) -> str:
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")
    return "\n".join(filter(None, [reasoning and f"<think>{reasoning}</think>", message["content"], *calls]))

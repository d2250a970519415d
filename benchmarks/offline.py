"""The reward model, DPO and SFT against TRL, on multi-turn conversations, in rows a second."""

import tempfile
from functools import partial
from typing import Any

import rlhf
from benchmarks.harness import Options, Row, Sweep
from benchmarks.trl_peer import our_settings, our_steps, peer_dtype, peer_settings, peer_step_seconds, problems
from rlhf.data.order import shuffled_rows

BATCH = 8


def conversations(options: Options, command: str) -> list[dict[str, Any]]:
    """One epoch of GSM8K's text, with no row twice. Every other pair has an earlier exchange in its prompt."""
    turns = [
        (row["prompt"], [{"role": "assistant", "content": row["answer"]}])
        for row in problems(options, 3 * BATCH * options.steps)
    ]
    rows = []
    for index in range(BATCH * options.steps):
        (earlier, earlier_answer), (question, right), (_, wrong) = turns[3 * index : 3 * index + 3]
        prompt = [*earlier, *earlier_answer, *question] if index % 2 else question
        pair = {"prompt": prompt, "chosen": right, "rejected": wrong}
        rows.append({"messages": prompt + right} if command == "sft" else pair)
    return rows


def ours(command: str, options: Options) -> float:
    settings = {"reward": rlhf.RewardConfig, "dpo": rlhf.DPOConfig, "sft": rlhf.SFTConfig}[command]
    with tempfile.TemporaryDirectory() as out:
        config = settings(**our_settings(options, out), batch_size=BATCH)
        steps = our_steps(getattr(rlhf, command)(config, data=conversations(options, command)).path)
    return BATCH * len(steps) / sum(step["seconds"] for step in steps)


def peer(command: str, options: Options) -> float:
    import datasets
    import trl

    name = {"reward": "Reward", "dpo": "DPO", "sft": "SFT"}[command]
    only_replies = {"assistant_only_loss": True} if command == "sft" else {}
    with tempfile.TemporaryDirectory() as out:
        config = getattr(trl, f"{name}Config")(
            **peer_settings(options, out, BATCH),
            model_init_kwargs={"dtype": peer_dtype(options)},
            train_sampling_strategy="sequential",
            **only_replies,
        )
        rows = conversations(options, command)
        data = datasets.Dataset.from_list(rows).select(shuffled_rows(len(rows), 0, 0, len(rows)))  # our batches
        seconds = peer_step_seconds(getattr(trl, f"{name}Trainer")(options.model, args=config, train_dataset=data))
    return BATCH * len(seconds) / sum(seconds)


def _row(command: str) -> Row:
    trl = partial(peer, command)
    return Row("rows/s", "TRL", partial(ours, command), trl, sweep=Sweep(trl, (1, 2, 4, 8), 1))


ROWS = {command: _row(command) for command in ("reward", "dpo", "sft")}

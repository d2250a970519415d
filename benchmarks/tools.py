"""GRPO against TRL with `tools=`: a long list of tools, three calls and an answer. In episodes a second."""

import random
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import rlhf
from benchmarks.harness import Options, Row, Sweep
from benchmarks.trl_peer import our_settings, our_steps, peer_dtype, peer_settings, peer_step_seconds

PROMPTS, GROUP_SIZE, CALLS, TOKENS_PER_TURN, KL_COEF = 4, 8, 3, 32, 0.04
SUBJECTS = ("weather", "tide", "price", "stock", "traffic", "score", "delay")


def _tool(subject: str) -> Callable[..., int]:
    def tool(day: int) -> int:
        return zlib.crc32(f"{subject} {day}".encode()) % 100

    tool.__name__ = subject
    tool.__doc__ = (
        f"Look up the {subject} that was recorded on a day.\n\nArgs:\n    day: The day of the week, from 1 to 7."
    )
    return tool


TOOLS = [_tool(subject) for subject in SUBJECTS]


def _question(number: int) -> list[dict[str, Any]]:
    return [{"role": "user", "content": f"Report {number}: look up any three records, and tell me the last one."}]


def _demonstration(number: int) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    draw, messages = random.Random(number), _question(number)
    for _ in range(CALLS):
        tool, day = draw.choice(TOOLS), draw.randint(1, 7)
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"day": day}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": tool.__name__, "content": str(tool(day))})
    answer = {"role": "assistant", "content": f"The last one is {messages[-1]['content']}."}
    return {"messages": [*messages, answer], "tools": [get_json_schema(tool) for tool in TOOLS]}


def caller(options: Options) -> str:
    """Both sides start from the model after a short SFT, which makes it call tools. It is kept for the next time."""
    from trl.chat_template_utils import qwen3_instruct_2507_training_chat_template as template

    run = Path("runs", f"tool-caller-{zlib.crc32(options.model.encode()):08x}")
    if not (run / "summary.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "template.jinja")).write_text(template)
            config = rlhf.SFTConfig(
                model=options.model,
                chat_template=str(file),
                out=str(run),
                resume=True,
                batch_size=3,
                lr=1e-3,
                eval_limit=0,
            )
            rlhf.sft(config, data=[_demonstration(number) for number in range(100, 148)])
    return str(run / "model")


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs within every group, so that no work can be skipped."""
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]


def ours(options: Options) -> float:
    with tempfile.TemporaryDirectory() as out:
        config = rlhf.GRPOConfig(
            **our_settings(replace(options, model=caller(options)), out),
            prompts_per_step=PROMPTS,
            group_size=GROUP_SIZE,
            max_new_tokens=TOKENS_PER_TURN,
            max_turns=CALLS + 1,
            kl_coef=KL_COEF,
        )
        data = [{"prompt": _question(number)} for number in range(PROMPTS)]
        steps = our_steps(rlhf.grpo(config, data=data, reward=_reward, tools=TOOLS).path)
    print("turns per episode:", *(step["turns"] for step in steps))
    return PROMPTS * GROUP_SIZE / fmean(step["seconds"] for step in steps)


def peer(options: Options, prompts: int = PROMPTS) -> float:
    import datasets
    import trl

    def reward(completions: list[list[dict[str, Any]]], **batch: Any) -> list[float]:
        print("turns per episode:", fmean(sum(each["role"] == "assistant" for each in all_) for all_ in completions))
        return _reward(**batch)

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            **peer_settings(options, out, prompts * GROUP_SIZE),
            model_init_kwargs={"dtype": peer_dtype(options)},
            num_generations=GROUP_SIZE,
            max_completion_length=2 * TOKENS_PER_TURN * (CALLS + 1),  # TRL's limit counts the tools' results too.
            max_tool_calling_iterations=CALLS,
            beta=KL_COEF,
        )
        data = datasets.Dataset.from_list([{"prompt": _question(number)} for number in range(prompts)])
        trainer = trl.GRPOTrainer(caller(options), reward, config, data, tools=TOOLS)
        # TRL has no limit for one turn, so without this a single reply that runs on would hold up its whole batch.
        trainer.generation_config.max_new_tokens = TOKENS_PER_TURN
        return prompts * GROUP_SIZE / fmean(peer_step_seconds(trainer))


ROWS = {"grpo-tools": Row("episodes/s", "TRL", ours, peer, sweep=Sweep(partial(peer, prompts=1), (1, 2, 4, 8), 1))}

"""GRPO against TRL, and generation alone against `generate`, on GSM8K's prompts. In completion tokens a second."""

import tempfile
import time
import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import rlhf
from benchmarks.harness import Options, Row, Sweep
from benchmarks.stand_in import stand_in_model, stand_in_prompts
from benchmarks.tiny import tiny_tokenizer
from benchmarks.trl_peer import our_settings, our_steps, peer_dtype, peer_settings, peer_step_seconds, problems
from rlhf.rewards.gsm8k import final_answer

STAND_IN = "a random model of Qwen2.5-0.5B's shape"


@dataclass(frozen=True)
class Workload:
    prompts: int = 4
    group_size: int = 8
    new_tokens: int = 256
    kl_coef: float = 0.04
    lora_rank: int = 0
    shots: tuple[int, ...] = (0,)
    """How many worked problems come before each prompt, in turn."""
    sparse: bool = False
    model: str | None = None
    first_micro_batch: int = 2
    """Where the sweep of the peer's micro-batch starts."""

    def rows(self, options: Options) -> list[dict[str, Any]]:
        """Exactly one step's worth, so that both sides see the same prompts however they shuffle."""
        if self.model == STAND_IN:
            return stand_in_prompts(self.prompts)
        rows = problems(options, self.prompts + max(self.shots))
        worked = [[*row["prompt"], {"role": "assistant", "content": row["answer"]}] for row in rows[self.prompts :]]
        prefixes = [[turn for turns in worked[:shots] for turn in turns] for shots in self.shots]
        asked = enumerate(rows[: self.prompts])
        return [row | {"prompt": prefixes[index % len(prefixes)] + row["prompt"]} for index, row in asked]

    def built(self) -> dict[str, Any]:
        """The model and the tokenizer, unless they are loaded by name."""
        if self.model != STAND_IN:
            return {}
        return {"model": stand_in_model(self.new_tokens // 2), "tokenizer": tiny_tokenizer()}

    def reward(
        self, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        if not self.sparse:  # it differs within every group, so that no work can be skipped
            return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]
        pairs = zip(completions, answer, strict=True)
        return [float(final_answer(reply["content"]) == final_answer(gold)) for (reply,), gold in pairs]


def ours(workload: Workload, options: Options) -> float:
    with tempfile.TemporaryDirectory() as out:
        built = workload.built()
        own: dict[str, Any] = {
            "model": "" if built else workload.model or options.model,
            "lora_rank": workload.lora_rank,
        }
        config = rlhf.GRPOConfig(
            **our_settings(options, out) | own,
            prompts_per_step=workload.prompts,
            group_size=workload.group_size,
            max_new_tokens=workload.new_tokens,
            kl_coef=workload.kl_coef,
        )
        steps = our_steps(rlhf.grpo(config, data=workload.rows(options), reward=workload.reward, **built).path)
    print("groups with signal:", *(step["groups_with_signal"] for step in steps))
    return sum(step["completion_tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def peer(workload: Workload, options: Options) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokens: list[int] = []

    def reward(**batch: Any) -> list[float]:
        tokens.append(sum(map(len, batch["completion_ids"])))
        return workload.reward(**batch)

    if built := workload.built():
        model, tokenizer = built["model"].to(getattr(torch, peer_dtype(options))), built["tokenizer"]
    else:
        model = workload.model or options.model
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.padding_side = "left"
    # What `rlhf` writes for a model with no template.
    tokenizer.chat_template = tokenizer.chat_template or "{{ messages[-1].content }}"
    lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear") if workload.lora_rank else None
    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            **peer_settings(options, out, workload.prompts * workload.group_size),
            model_init_kwargs=None if built else {"dtype": peer_dtype(options)},
            num_generations=workload.group_size,
            max_completion_length=workload.new_tokens,
            beta=workload.kl_coef,
        )
        data = datasets.Dataset.from_list(workload.rows(options))
        trainer = trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, peft_config=lora)
        seconds = peer_step_seconds(trainer)
    return sum(tokens[-len(seconds) :]) / sum(seconds)


def generation(options: Options, *, stock: bool) -> float:
    """Only the tokens up to each reply's stop count, though `generate` runs every row until the last one ends."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rlhf.distributed.processes import Distributed
    from rlhf.model.preparing import prepare
    from rlhf.rollout.engine.sampler import generate
    from rlhf.rollout.sampling import Request

    workload, tokenizer = Workload(), AutoTokenizer.from_pretrained(options.model, padding_side="left")
    chats, stop = [row["prompt"] for row in workload.rows(options)], tokenizer.eos_token_id
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=peer_dtype(options) if stock else "auto")
    if stock:
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        batch = batch.to(model.device)
    else:
        distributed = Distributed(rlhf.ScoreConfig(dtype=options.dtype))
        network = prepare(model, distributed.device, distributed.dtype)
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def tokens_sampled(most: int) -> int:
        if not stock:
            requests = [Request(prompt, most, (index,)) for index, prompt in enumerate(prompts)]
            groups = generate(network, requests, workload.group_size, 1.0, {stop})
            return sum(len(each.tokens) for group in groups for each in group)
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": workload.group_size}
        rows = model.generate(**batch, **sampling, max_new_tokens=most)[:, batch["input_ids"].shape[1] :].tolist()
        return sum(row.index(stop) + 1 if stop in row else len(row) for row in rows)

    torch.manual_seed(0)
    tokens_sampled(2)
    started = time.perf_counter()
    return tokens_sampled(workload.new_tokens) / (time.perf_counter() - started)


_SHORT = partial(Workload, new_tokens=16, lora_rank=16)
WORKLOADS = {
    "grpo-dense": Workload(),
    "grpo-sparse": Workload(sparse=True, kl_coef=0),
    "grpo-few-shot": Workload(prompts=2, new_tokens=48, kl_coef=0, lora_rank=16, shots=(5,), first_micro_batch=1),
    # Shapes that nothing was tuned for.
    "wide-distilgpt2": _SHORT(model="distilbert/distilgpt2", new_tokens=48, first_micro_batch=8),
    "wide-360m": _SHORT(model="HuggingFaceTB/SmolLM2-360M-Instruct", prompts=2, group_size=4, first_micro_batch=4),
    "wide-long-prompt": _SHORT(prompts=1, group_size=2, shots=(10,), first_micro_batch=1),
    "wide-uneven": _SHORT(group_size=2, shots=(0, 0, 0, 4), first_micro_batch=1),
    "wide-group-of-32": _SHORT(prompts=1, group_size=32, first_micro_batch=8),
    "wide-200-prompts": _SHORT(
        model="distilbert/distilgpt2", prompts=200, group_size=2, new_tokens=4, first_micro_batch=8
    ),
}


ONLY_IF_NAMED = "gpu-recipe"
WORKLOADS[ONLY_IF_NAMED] = Workload(64, 8, 512, kl_coef=0.001, lora_rank=32, model=STAND_IN, first_micro_batch=16)


def _row(workload: Workload) -> Row:
    # A sweep runs on one prompt of each length, or on as many as make up a few micro-batches.
    completions = max(4 * workload.first_micro_batch, workload.group_size * len(workload.shots))
    part = replace(workload, prompts=min(workload.prompts, completions // workload.group_size))
    sizes = tuple(size for size in (1, 2, 4, 8, 16, 32) if part.prompts * part.group_size % size == 0)
    sweep = Sweep(partial(peer, part), sizes, workload.first_micro_batch)
    return Row("tokens/s", "TRL", partial(ours, workload), partial(peer, workload), sweep=sweep)


ROWS = {name: _row(workload) for name, workload in WORKLOADS.items()}
_GENERATE = partial(generation, stock=True)
# `generate` has no micro-batch: it takes all 32 rows at once.
ROWS["generation"] = Row(
    "tokens/s",
    "generate",
    partial(generation, stock=False),
    _GENERATE,
    sweep=Sweep(_GENERATE, (32,), 32, ("bfloat16", "float32")),
)

"""GRPO and PPO against TRL, on GSM8K's prompts."""

import subprocess
import sys
import tempfile
import zlib
from itertools import islice
from typing import Any

import rlhf
from benchmarks.harness import Options, Row
from benchmarks.trl_peer import our_settings, our_steps, peer_settings, peer_step_seconds

GRPO_PROMPTS, GROUP_SIZE, GRPO_TOKENS, GRPO_KL = 4, 8, 256, 0.04
PPO_PROMPTS, PPO_TOKENS, PPO_EPOCHS = 16, 48, 2
LAST_TRL_WITH_PPO = "trl==1.12.0"


def varying(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no work can be skipped."""
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]


def prompts(options: Options, count: int) -> list[dict[str, Any]]:
    """Exactly one step's worth, so that both sides see the same prompts however they shuffle."""
    return list(islice(rlhf.read_data(rlhf.DataConfig(data=options.gsm8k)), count))


def tokens_a_second(steps: list[dict[str, Any]]) -> float:
    return sum(step["completion_tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def our_grpo(options: Options) -> float:
    with tempfile.TemporaryDirectory() as out:
        sizes: dict[str, Any] = {
            "prompts_per_step": GRPO_PROMPTS,
            "group_size": GROUP_SIZE,
            "max_new_tokens": GRPO_TOKENS,
        }
        config = rlhf.GRPOConfig(**our_settings(options, out), **sizes, kl_coef=GRPO_KL)
        return tokens_a_second(our_steps(rlhf.grpo(config, data=prompts(options, GRPO_PROMPTS), reward=varying).path))


def peer_grpo(options: Options) -> float:
    import datasets
    import trl

    tokens: list[int] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return varying(completion_ids)

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            **peer_settings(options, out, 1, GRPO_PROMPTS * GROUP_SIZE),
            model_init_kwargs={"dtype": "float32"},
            num_generations=GROUP_SIZE,
            max_completion_length=GRPO_TOKENS,
            beta=GRPO_KL,
        )
        data = datasets.Dataset.from_list(prompts(options, GRPO_PROMPTS))
        seconds = peer_step_seconds(trl.GRPOTrainer(options.model, reward, config, data))
    return sum(tokens[1:]) / sum(seconds)


def untrained_reward_model(options: Options) -> Any:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype="float32")


def our_ppo(options: Options) -> float:
    """With a separate critic, as TRL has. In episodes a second, since TRL does not log its tokens."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as reward_model:
        untrained_reward_model(options).save_pretrained(reward_model)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(reward_model)
        sizes: dict[str, Any] = {"prompts_per_step": PPO_PROMPTS, "max_new_tokens": PPO_TOKENS, "passes": PPO_EPOCHS}
        config = rlhf.PPOConfig(**our_settings(options, out), **sizes, critic="separate")
        steps = our_steps(rlhf.ppo(config, data=prompts(options, PPO_PROMPTS), reward=reward_model).path)
    return PPO_PROMPTS * len(steps) / sum(step["seconds"] for step in steps)


def peer_ppo(options: Options) -> float:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as packages:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
        subprocess.run([*install, LAST_TRL_WITH_PPO], check=True)
        sys.path.insert(0, packages)
        import datasets
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # TRL needs one that is not the stop token
        chats = [row["prompt"] for row in prompts(options, PPO_PROMPTS)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        data = datasets.Dataset.from_dict({"input_ids": ids})
        config = PPOConfig(
            **peer_settings(options, out, 2, PPO_PROMPTS),
            total_episodes=PPO_PROMPTS * options.steps,
            num_ppo_epochs=PPO_EPOCHS,
            response_length=PPO_TOKENS,
            local_rollout_forward_batch_size=PPO_PROMPTS,
            temperature=1.0,
            stop_token="eos",
            num_sample_generations=0,
        )
        policy, reference = (AutoModelForCausalLM.from_pretrained(options.model, dtype="float32") for _ in range(2))
        reward_model, critic = (untrained_reward_model(options) for _ in range(2))
        trainer = PPOTrainer(config, tokenizer, policy, reference, reward_model, data, critic, eval_dataset=data)
        seconds = peer_step_seconds(trainer)
    return PPO_PROMPTS * len(seconds) / sum(seconds)


ROWS = {
    "grpo-dense": Row("completion tokens/s", "TRL", our_grpo, peer_grpo),
    "rlhf-ppo": Row("episodes/s", "TRL 1.12", our_ppo, peer_ppo),
}

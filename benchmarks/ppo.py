"""PPO against the last TRL that has it, on GSM8K's prompts."""

import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import rlhf
from benchmarks.harness import Options, Row
from benchmarks.trl_peer import our_settings, our_steps, peer_settings, peer_step_seconds, problems

PROMPTS, NEW_TOKENS, EPOCHS = 16, 48, 2
LAST_TRL_WITH_PPO = "trl==1.12.0"


def untrained_reward_model(options: Options) -> Any:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype="float32")


def ours(critic: str, options: Options) -> float:
    """In episodes a second, since TRL does not log its tokens."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as reward_model:
        untrained_reward_model(options).save_pretrained(reward_model)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(reward_model)
        settings: dict[str, Any] = our_settings(options, out) | {"critic": critic}
        config = rlhf.PPOConfig(**settings, prompts_per_step=PROMPTS, max_new_tokens=NEW_TOKENS, passes=EPOCHS)
        steps = our_steps(rlhf.ppo(config, data=problems(options, PROMPTS), reward=reward_model).path)
    return PROMPTS * len(steps) / sum(step["seconds"] for step in steps)


def peer(options: Options) -> float:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as packages:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
        subprocess.run([*install, LAST_TRL_WITH_PPO], check=True)
        sys.path.insert(0, packages)
        import datasets
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # TRL needs one that is not the stop token
        chats = [row["prompt"] for row in problems(options, PROMPTS)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        data = datasets.Dataset.from_dict({"input_ids": ids})
        config = PPOConfig(
            **peer_settings(options, out, 8, PROMPTS),
            total_episodes=PROMPTS * options.steps,
            num_ppo_epochs=EPOCHS,
            response_length=NEW_TOKENS,
            local_rollout_forward_batch_size=PROMPTS,
            temperature=1.0,
            stop_token="eos",
            num_sample_generations=0,
        )
        policy, reference = (AutoModelForCausalLM.from_pretrained(options.model, dtype="float32") for _ in range(2))
        reward_model, critic = (untrained_reward_model(options) for _ in range(2))
        trainer = PPOTrainer(config, tokenizer, policy, reference, reward_model, data, critic, eval_dataset=data)
        seconds = peer_step_seconds(trainer)
    return PROMPTS * len(seconds) / sum(seconds)


# TRL's critic is always a separate model.
ROWS = {
    "rlhf-ppo": Row("episodes/s", "TRL 1.12", partial(ours, "separate"), peer),
    "rlhf-ppo-shared": Row("episodes/s", "TRL 1.12", partial(ours, "shared"), peer),
}

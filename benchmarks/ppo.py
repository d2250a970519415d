"""PPO against the last TRL that has it, on GSM8K's prompts."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from typing import Any

import rlhf
from benchmarks.harness import Options, Row, Sweep
from benchmarks.trl_peer import our_settings, our_steps, peer_dtype, peer_settings, peer_step_seconds, problems

PROMPTS, NEW_TOKENS, EPOCHS = 16, 48, 2
LAST_TRL_WITH_PPO = "trl==1.12.0"


def untrained_reward_model(options: Options, dtype: str) -> Any:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype=dtype)


def ours(critic: str, options: Options) -> float:
    """In episodes a second, since TRL does not log its tokens."""
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as reward_model:
        untrained_reward_model(options, "float32").save_pretrained(reward_model)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(reward_model)
        settings: dict[str, Any] = our_settings(options, out) | {"critic": critic}
        config = rlhf.PPOConfig(**settings, prompts_per_step=PROMPTS, max_new_tokens=NEW_TOKENS, passes=EPOCHS)
        steps = our_steps(rlhf.ppo(config, data=problems(options, PROMPTS), reward=reward_model).path)
    return PROMPTS * len(steps) / sum(step["seconds"] for step in steps)


@cache
def _install_peer() -> tempfile.TemporaryDirectory[str]:
    """For this process only. The cache keeps the folder alive."""
    packages = tempfile.TemporaryDirectory()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages.name]
    subprocess.run([*install, LAST_TRL_WITH_PPO], check=True)
    sys.path.insert(0, packages.name)
    return packages


def peer(options: Options) -> float:
    _install_peer()
    with tempfile.TemporaryDirectory() as out:
        import datasets
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # TRL needs one that is not the stop token
        chats = [row["prompt"] for row in problems(options, PROMPTS)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        data = datasets.Dataset.from_dict({"input_ids": ids})
        config = PPOConfig(
            **peer_settings(options, out, PROMPTS),
            total_episodes=PROMPTS * options.steps,
            num_ppo_epochs=EPOCHS,
            response_length=NEW_TOKENS,
            local_rollout_forward_batch_size=PROMPTS,
            temperature=1.0,
            stop_token="eos",
            num_sample_generations=0,
        )
        dtype = peer_dtype(options)
        policy, reference = (AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype) for _ in range(2))
        reward_model, critic = (untrained_reward_model(options, dtype) for _ in range(2))
        trainer = PPOTrainer(config, tokenizer, policy, reference, reward_model, data, critic, eval_dataset=data)
        seconds = peer_step_seconds(trainer)
    return PROMPTS * len(seconds) / sum(seconds)


_SWEEP = Sweep(peer, (1, 2, 4, 8, 16), 8)
# TRL's critic is always a separate model.
ROWS = {
    "rlhf-ppo": Row("episodes/s", "TRL 1.12", partial(ours, "separate"), peer, sweep=_SWEEP),
    "rlhf-ppo-shared": Row("episodes/s", "TRL 1.12", partial(ours, "shared"), peer, sweep=_SWEEP),
}

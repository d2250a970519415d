"""Makes version_1.zip. Run it in an empty folder, with a checkout of commit 66078e4 first on PYTHONPATH."""

import json
import shutil
from pathlib import Path

from benchmarks.tiny import tiny_model, tiny_tokenizer
from classic.cli import main as classic
from rlhf.cli import main as rlhf

REWARD = "def length(completions, **_):\n    return [len(text) for text in completions]\n"
ONLINE = "--reward rewards.py:length --prompts-per-step 2 --group-size 2 --max-new-tokens 4"

tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2).save_pretrained("tiny")
tiny_tokenizer().save_pretrained("tiny")
Path("rewards.py").write_text(REWARD)
# Some prompts differ only in case, which this version took for different prompts.
prompts = [f"Item {number}" for number in range(100)] + [f"ITEM {number}" for number in range(0, 100, 3)]
rows = [{"prompt": prompt, "chosen": "123", "rejected": "abc"} for prompt in prompts]
Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
for name, flags in {"sft": "--raw-text", "dpo": "", "reward": "", "grpo": ONLINE, "ppo": ONLINE}.items():
    rlhf(f"{name} --model tiny --data pairs.jsonl --out {name} --steps 2 --lora-rank 2 --lr 0.01 {flags}".split())
classic(["train", "a2c", "--env", "CartPole-v1", "--steps", "500", "--hidden", "8", "--out", "a2c"])
shutil.make_archive("../version_1", "zip")

import copy
import zlib

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from benchmarks.tiny import tiny_model, tiny_tokenizer
from classic.runtime.system.seeding import seeded
from rlhf.algorithms.grpo import GRPO
from rlhf.distributed.processes import Distributed
from rlhf.model.preparing import prepare

CPU = torch.device("cpu")
PROMPTS = [{"prompt": f"Count to {number} " + "!" * (number % 7)} for number in range(20)]
SMALL = {"prompts_per_step": 3, "group_size": 4, "max_new_tokens": 9, "eval_limit": 0, "lr": 1e-2, "steps": 2}
# For comparisons with an oracle, to more digits than half precision has. test_precision.py covers that.
EXACT = {"dtype": "float32"}
SMALL |= EXACT


def varying(completion_ids, **_):
    return [zlib.crc32(str(tokens).encode()) / 2**32 for tokens in completion_ids]


def network_of(model, dtype=torch.float32):
    return prepare(copy.deepcopy(model), CPU, dtype)


def talkative_model(family="llama", **changes):
    """A tenth of its vocabulary stops, so that completions differ in length."""
    model = tiny_model(family, **changes)
    model.generation_config.eos_token_id = [2, *range(40, 49)]
    return model


def objects(model=None, reward=varying, data=PROMPTS, tokenizer=None):
    model = talkative_model() if model is None else model
    return {"model": model, "tokenizer": tokenizer or tiny_tokenizer(), "data": data, "reward": reward}


def run_grpo(given=None, **settings):
    return rlhf.grpo(rlhf.GRPOConfig(**SMALL | settings), **given or objects())


def grpo_trainer(given=None, **settings):
    config = rlhf.GRPOConfig(**SMALL | settings)
    return GRPO(config, Distributed(config), given or objects())


def watch_gradients(trainer):
    """A list that receives each update's gradient, by weight name, just before clipping."""
    seen, step = [], trainer.optimizer.step

    def watched(lr):
        seen.append({name: each.clone() for name, each in trainer.optimizer.gradients().items()})
        return step(lr)

    trainer.optimizer.step = watched
    return seen


def save_model(folder, model=None, tokenizer=None):
    (talkative_model() if model is None else model).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


def pairs(count=12):
    """The reply in digits is the better one."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    return [
        {"prompt": f"Item {n}" + "?" * (n % 3), "chosen": str(n * 7919)[:3], "rejected": letters[n % 20 :][: 2 + n % 3]}
        for n in range(1, count + 1)
    ]


def tiny_classifier(family="llama", labels=("score",), seed=0, **changes):
    config = tiny_model(family, **changes).config
    config.id2label = dict(enumerate(labels))
    config.label2id = {name: index for index, name in enumerate(labels)}
    with seeded(seed):
        return AutoModelForSequenceClassification.from_config(config).eval()


def trainer_of(kind, config, given):
    return kind(config, Distributed(config), given)


def stock_score(folder, prompt, reply):
    """As a user would get it, with transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    ids = (tokenizer.apply_chat_template(messages) if tokenizer.chat_template else tokenizer(prompt + reply))[
        "input_ids"
    ]
    return model(torch.tensor([ids])).logits[0].detach()

"""Write data/reviews: pairs of distilgpt2's continuations of review openings, ranked by a sentiment classifier.

python data/make_reviews.py
"""

import itertools
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlhf
from rlhf.model.preparing import prepare
from rlhf.rollout.engine.sampler import generate
from rlhf.rollout.sampling import Request

WRITER = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
THINGS = (
    "movie film book novel album show play game restaurant hotel cafe concert museum series documentary "
    "phone camera laptop car bike sequel podcast musical course tour meal app festival story soundtrack"
)
OPENINGS = [
    "This {} was", "The {} is", "I thought the {} was", "Overall, the {} is", "Honestly, this {}",
    "My review of the {}: it", "In the end, the {} felt", "To be frank, the {} was", "I found this {}",
    "What can I say about this {}? It", "The first thing about this {} is that it", "For the price, this {} is",
    "My friends said the {} was", "Compared to the last one, this {} is", "After a week, I think the {} is",
    "Verdict: the {} is", "We all agreed that the {} was", "From start to finish, the {}",
    "Most of the {} is", "Looking back, the {} seemed",
]  # fmt: skip
TEST_PROMPTS, SAMPLES, NEW_TOKENS = 150, 8, 20
SMALLEST_GAP = 0.5  # in the probability of "positive"


def main() -> None:
    shuffler = random.Random(0)
    prompts = [opening.format(thing) for opening, thing in itertools.product(OPENINGS, THINGS.split())]
    shuffler.shuffle(prompts)
    tokenizer = AutoTokenizer.from_pretrained(WRITER)
    network = prepare(AutoModelForCausalLM.from_pretrained(WRITER), torch.device("cpu"), torch.float32)
    requests = [Request(tokenizer.encode(prompt), NEW_TOKENS, (index,)) for index, prompt in enumerate(prompts)]
    groups = generate(network, requests, SAMPLES, 0.8, {tokenizer.eos_token_id})
    texts = [[tokenizer.decode(each.tokens, skip_special_tokens=True) for each in group] for group in groups]
    rows = [
        {"prompt": prompt, "completion": text} for prompt, group in zip(prompts, texts, strict=True) for text in group
    ]
    scores = (row["reward"] or 0.0 for row in rlhf.score(rlhf.ScoreConfig(), data=rows, reward=JUDGE))

    lines: dict[str, list[str]] = {"train": [], "test": []}
    for index, (prompt, group) in enumerate(zip(prompts, texts, strict=True)):
        scored = [(next(scores), text) for text in group]
        ranked = sorted((each for each in scored if len(each[1].split()) > 3 and "\ufffd" not in each[1]), reverse=True)
        # The best with the worst, the second best with the second worst, and so on.
        pairs = [
            (best, worst)
            for best, worst in zip(ranked, reversed(ranked), strict=True)
            if best[0] - worst[0] > SMALLEST_GAP
        ]
        split, most = ("test", 1) if index < TEST_PROMPTS else ("train", SAMPLES)
        for (_, chosen), (_, rejected) in shuffler.sample(pairs, min(most, len(pairs))):
            lines[split].append(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}) + "\n")

    folder = Path(__file__).parent / "reviews"
    folder.mkdir(exist_ok=True)
    for split, some in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(some))


if __name__ == "__main__":
    main()

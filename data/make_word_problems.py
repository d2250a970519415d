"""Write data/word_problems: one-step arithmetic in GSM8K's format, easy enough for a 135M model to learn.

python data/make_word_problems.py
"""

import itertools
import json
import operator
import random
from pathlib import Path

NAMES = "Ada Ben Chloe Dev Elena Farid Grace Hugo Ivy Jamal Kira Leo Mei Noah Olga Priya Rosa Sam Tariq Uma"
THINGS = "apples pencils marbles stickers books cookies shells coins stamps balloons cards oranges buttons"
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
STORIES = {
    "+": [
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} has {a} {things} and {other} has {b}. How many {things} do they have together?",
        "There are {a} {things} in a box. {name} puts in {b} more. How many {things} are in the box?",
        "{name} found {a} {things} on Monday and {b} on Tuesday. How many {things} is that in total?",
        "{other} gives {b} {things} to {name}, who already had {a}. How many {things} does {name} have?",
    ],
    "-": [
        "{name} has {a} {things} and gives {b} to {other}. How many {things} does {name} have left?",
        "A shop had {a} {things} and sold {b}. How many {things} are left?",
        "{name} had {a} {things} but lost {b} of them. How many {things} remain?",
        "There are {a} {things} on a table. {name} takes {b} away. How many {things} are still there?",
        "{name} has {a} {things} and {other} has {b}. How many more {things} does {name} have?",
    ],
    "*": [
        "{name} has {a} bags with {b} {things} in each. How many {things} are there in all?",
        "Each box holds {b} {things}. How many {things} are in {a} boxes?",
        "{name} buys {a} {things} for ${b} each. How many dollars does {name} spend?",
        "{name} collects {b} {things} every day. How many {things} does {name} collect in {a} days?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many {things} does each friend get?",
        "{name} divides {a} {things} into {b} equal piles. How many {things} are in each pile?",
    ],
}
PROBLEMS = {"train": 1000, "test": 200}


def sums_by_split(random: random.Random) -> dict[str, dict[str, list[tuple[int, int]]]]:
    """Hold out whole sums: if 3 + 4 is in the test split, neither it nor 4 + 3 is ever trained on."""
    splits: dict[str, dict[str, list[tuple[int, int]]]] = {"train": {}, "test": {}}
    for sign in OPERATIONS:
        pairs = list(itertools.combinations_with_replacement(range(2, 13 if sign in "+-" else 10), 2))
        random.shuffle(pairs)
        for split, part in (("test", pairs[: len(pairs) // 4]), ("train", pairs[len(pairs) // 4 :])):
            both_ways = [*part, *((b, a) for a, b in part)]
            inverse = {"-": operator.add, "/": operator.mul}.get(sign)
            splits[split][sign] = [(inverse(a, b), b) for a, b in both_ways] if inverse else both_ways
    return splits


def main() -> None:
    generator = random.Random(0)
    stories = [(sign, story) for sign, some in STORIES.items() for story in some]
    folder = Path(__file__).parent / "word_problems"
    folder.mkdir(exist_ok=True)
    for split, sums in sums_by_split(generator).items():
        problems: dict[str, str] = {}
        while len(problems) < PROBLEMS[split]:
            sign, story = generator.choice(stories)
            a, b = generator.choice(sums[sign])
            name, other = generator.sample(NAMES.split(), 2)
            question = story.format(a=a, b=b, name=name, other=other, things=generator.choice(THINGS.split()))
            result = OPERATIONS[sign](a, b)
            problems[question] = f"{a} {sign} {b} = {result}\n#### {result}"
        lines = (json.dumps({"question": question, "answer": answer}) for question, answer in problems.items())
        (folder / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

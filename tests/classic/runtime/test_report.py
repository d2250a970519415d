"""The page, from run folders written by hand."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from classic.cli import main
from classic.runtime.report.curves import curves
from classic.runtime.report.diagnostics import diagnostics
from classic.runtime.report.ranking import rankings
from classic.runtime.report.runs import find_runs
from classic.runtime.verdict import compare, verdict
from tests.helpers import refusal, write_lines

MARKUP = '</div></svg><script>alert(1)</script><img src=x onerror="alert(2)">{{ 7 * 7 }}\x1b[2J\ud800'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def summary_of(**changes):
    comparisons = [each for name, change in changes.items() for each in compare(name, [0] * 20, change, "prompts")]
    return {"seconds": 1, "before": {"reward": 0}, "after": {"reward": 1}, "verdict": verdict(comparisons)}


def write_run(name, rewards=(0, 1, 2), text="fine", finished=True, **settings):
    Path(name, "evaluation").mkdir(parents=True)
    Path(name, "config.json").write_text(json.dumps({"command": "rlhf grpo", "seed": 0, "model": text} | settings))
    lines = [{"step": step, "reward": reward, "kl": step / 10, text: 1} for step, reward in enumerate(rewards, 1)]
    write_lines(f"{name}/metrics.jsonl", lines)
    row = {"prompt": [{"role": text, "content": text}] * 2, "completion": text, "reward": 1, "finished": True}
    write_lines(f"{name}/samples.jsonl", [{"step": 1, "group": 0, **row}])
    pair = {"chosen": text, "rejected": text, "scores": {"chosen": 0, "rejected": 1}}
    for moment in ("before", "after") if finished else ("before",):
        write_lines(f"{name}/evaluation/{moment}.jsonl", [row | pair])
    if finished:
        Path(name, "summary.json").write_text(json.dumps(summary_of(reward=[1] * 20) | {"warnings": [text]}))


def test_the_page_leads_with_the_verdict_and_text_stays_text():
    write_run("run", text=MARKUP)
    main(["report", "run"])
    page = Page("run/report.html")
    assert page.tags.isdisjoint({"script", "img", "link", "a"})
    assert page.attributes.isdisjoint({"src", "href", "onerror"})
    assert page.text.count("<script>alert(1)</script>") >= 10
    assert "\x1b" not in page.text
    order = ["Better: reward 0 → 1", "Curves", "Calibration", "worst mistakes", "Before and after", "Reward against KL"]
    assert sorted(order, key=page.text.index) == order


def test_held_out_points_have_their_intervals():
    write_run("run")
    ends = {
        moment: {"reward": at, "reward_low": at - 1, "reward_high": at + 2}
        for at, moment in enumerate(("before", "after"))
    }
    Path("run/summary.json").write_text(json.dumps(summary_of() | ends))
    (chart, *_) = curves(find_runs([Path("run")]))
    assert [list(each) for each in chart.series[1].band] == [[-1, 0], [2, 3]]
    main(["report", "run"])
    assert Path("run/report.html").read_text("utf-8").count('class="interval"') == 2


def test_runs_on_one_test_are_ranked_over_their_seeds():
    results = {"low": [1, 2, 3, 4], "high": [5, 6, 7, 8], "close": [4, 5, 7, 9], "lone": [0], "elsewhere": [99]}
    results |= {"edited": [99], "cut": [-1] * 4}
    for lr, (name, rewards) in enumerate(results.items()):
        for seed, reward in enumerate(rewards):
            setup = {"held_out_prompts": name if name == "elsewhere" else "the same"}
            write_run(f"all/{name}-{seed}", lr=lr, seed=seed, setup=setup)
            summary = summary_of(reward=[1] * 20) | {"after": {"reward": reward, "finished": float(name != "cut")}}
            summary["fingerprints"] = {"reward": str(name == "edited")}
            Path(f"all/{name}-{seed}/summary.json").write_text(json.dumps(summary))
    (ranking,) = rankings(find_runs([Path("all")]))
    assert [(place.name, place.mean, place.standing) for place in ranking.places] == [
        ("high (4 seeds)", 6.5, ""),
        ("close (4 seeds)", 6.25, "not distinguishable from the first"),
        ("low (4 seeds)", 2.5, "worse than the first"),
        ("lone-0", 0, "it takes 4 seeds of each to tell it from the first"),
        ("cut (4 seeds)", -1, "100% of its replies were cut off, so compare them with `rlhf eval --baseline`"),
    ]
    main(["report", "all"])
    text = Page("all/report.html").text
    assert (
        text.index("Ranked by held-out reward") < text.index("Each run against its own start") < text.index("Better:")
    )


@pytest.mark.parametrize("rewards", [(), (1,), (None, None), (5, 5, 5), (1e-300, 1e300), range(5000)])
def test_a_run_in_progress_has_a_report(rewards):
    write_run("run", rewards, finished=False)
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 99999, "rew')
    main(["report", "run"])
    assert f"has not finished, and is at step {len(rewards):,}." in Page("run/report.html").text
    assert "nan" not in Path("run/report.html").read_text()
    assert Path("run/report.html").stat().st_size < 60_000


def test_seeds_make_a_band_and_other_settings_make_another_curve(capsys):
    write_run("a-1", (0, 2, 4), seed=1)
    write_run("a-2", (2, 6), seed=2, finished=False)
    write_run("b", (9, 9, 9), lr=0.5)
    together, _, apart, _ = curves(find_runs([Path()]))[0].series
    assert (together.name, together.y.tolist()) == ("a (2 seeds)", [1, 4, 4])
    assert [edge.tolist() for edge in together.band] == [[0, 2, 4], [2, 6, 4]]
    assert (apart.name, apart.band) == ("b", None)
    main(["report", "a-1", "a-2", "b"])
    assert "polygon" in Page(capsys.readouterr().out.strip()).tags


def test_runs_with_one_seed_are_not_a_band_and_no_secret_is_shown():
    for name in "ab":
        write_run(name, env_kwargs='{"api_key": "open sesame"}')
    assert [family.name for family in find_runs([Path()])] == ["a", "b"]
    main(["report", "a"])
    assert "api_key" in Page("a/report.html").text
    assert "sesame" not in Page("a/report.html").text


def test_mistakes_are_named_and_no_other_file_is_overwritten(capsys):
    write_run("run")
    Path("mine.html").write_text("mine")
    assert "is not a report" in refusal(main, ["report", "run", "--out", "mine.html"], capsys)
    assert Path("mine.html").read_text() == "mine"
    assert "absent is not a run folder" in refusal(main, ["report", "absent"], capsys)
    Path("run/metrics.jsonl").write_text("oops\n")
    assert "metrics.jsonl is damaged" in refusal(main, ["report", "run"], capsys)


UP, DOWN, FLAT = [1] * 20, [-1] * 20, [1, -1] * 10


@pytest.mark.parametrize(
    ("summary", "logged", "expected"),
    [
        (summary_of(judge=UP, reward=UP), {"length": [20, 22, 19, 25], "entropy": [2, 1.5, 1, 1]}, []),
        (summary_of(judge=DOWN, reward=UP), {}, ["Reward hacking"]),
        (summary_of(accuracy=DOWN, reward=UP), {}, ["Reward hacking"]),
        (
            summary_of(judge=UP, reward=UP),
            {"eval_judge": [1, 5, 3, 1], "eval_reward": [0, 0.5, 1, 1]},
            ["Reward hacking"],
        ),
        (summary_of(accuracy=UP, reward=UP), {"eval_accuracy": [1, 5, 3, 1], "eval_reward": [1, 5, 3, 1]}, []),
        (
            {"before": {"judge": 2, "reward": 0}},
            {"eval_judge": [1] * 4, "eval_reward": [1] * 4},
            ["Possible reward hacking"],
        ),
        (summary_of(judge=FLAT, reward=UP), {}, ["Possible reward hacking"]),
        (summary_of(judge=DOWN, reward=FLAT), {}, []),
        ({}, {"length": [20, 22, 50, 90]}, ["Length drift"]),
        ({}, {"length": [90, 50, 22, 20], "entropy": [2, 1, 0.2, 0.1]}, ["Length drift", "Entropy collapse"]),
        (
            {"after": {"length_correlation": 0.8, "longer_wins": 0.7, "accuracy": 0.69}},
            {},
            ["Length bias", "No better than length"],
        ),
    ],
)
def test_what_the_figures_show_is_named(summary, logged, expected):
    metrics = [{"step": step} | {name: values[step] for name, values in logged.items()} for step in range(4)]
    assert [each.name for each in diagnostics(summary, metrics)] == expected

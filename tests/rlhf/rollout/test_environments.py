import json
import random
from pathlib import Path

import gymnasium
import pytest
import torch

import rlhf
from rlhf.cli import main
from rlhf.evaluation.assessment import compare_replies
from rlhf.rollout.episodes.games import GuessTheNumber
from tests.helpers import read_lines
from tests.rlhf.support import SMALL, grpo_trainer, objects, save_model, talkative_model, tiny_tokenizer


class Dice:
    """Like GEM's environments, it takes no options, draws from the global generator and has a suffix."""

    def reset(self, seed=None):
        random.seed(seed)
        self.turn, self.seed = 0, seed
        return str(seed), {"suffix": "Go"}

    def step(self, text):
        assert not torch.is_inference_mode_enabled()
        self.turn += 1
        return str(random.randrange(10**6)), len(text), self.turn == 3, False, {}


class Endless:
    def __init__(self, truncates_at=0):
        self.truncates_at = truncates_at

    def reset(self, *, seed, options):
        self.turn = 0
        return json.dumps(options), {}

    async def step(self, text):
        self.turn += 1
        return "On", 1, False, self.turn == self.truncates_at, {}


def playing(env, model=None, **others):
    return {"model": model or talkative_model(), "tokenizer": tiny_tokenizer(), "env": env} | others


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_each_episode_goes_as_it_would_alone(family):
    groups = grpo_trainer(playing(Dice, talkative_model(family))).rollout()
    starts = [{each.example.prompt[0]["content"] for each in group} for group in groups]
    assert [len(each) for each in starts] == [1, 1, 1]
    assert len(set.union(*starts)) == 3
    for trajectory in (each for group in groups for each in group):
        seed, suffix = trajectory.example.prompt[0]["content"].split()
        alone, replies = random.Random(int(seed)), trajectory.messages[::2]
        heard = [each["content"] for each in trajectory.messages[1::2]] + [trajectory.episode.last_observation]
        assert (suffix, heard) == ("Go", [str(alone.randrange(10**6)) for _ in range(3)])
        assert trajectory.reward == sum(len(each["content"]) for each in replies)


def test_only_the_models_tokens_are_trained_on_and_a_cut_off_turn_is_closed():
    trainer, tokenizer = grpo_trainer(playing(Dice)), tiny_tokenizer()
    groups = trainer.rollout()
    trainer.sample_groups = lambda: groups
    metrics = trainer.train_step().metrics
    assert metrics["sampler_gap"] < 1e-4
    assert metrics["length"] <= 3 * SMALL["max_new_tokens"]
    cut = next(each for group in groups for each in group if not each.turns[0].finished)
    between = tokenizer.decode(cut.turns[1].prompt[len(cut.turns[0]) :])
    assert between == f"</s>u:{cut.messages[1]['content']}</s>a:"


def test_with_no_template_an_observation_is_a_paragraph():
    first = grpo_trainer(playing(Endless(2)), raw_text=True).rollout()[0][0]
    assert tiny_tokenizer().decode(first.turns[1].prompt[len(first.turns[0]) :]) == "\n\nUser: On\n\nAssistant:"


def test_the_row_is_given_whole_as_options():
    rows = [{"Secret": 7, "words": ["a", "b"]}]
    trainer = grpo_trainer(playing(Endless(1), data=rows), prompt_suffix="Be brief.")
    assert trainer.rollout()[0][0].example.prompt == [{"role": "user", "content": f"{json.dumps(rows[0])} Be brief."}]


@pytest.mark.parametrize(
    ("env", "settings", "turns", "limit"),
    [(Endless(2), {}, 2, None), (Endless, {"max_turns": 3}, 3, "out_of_turns"), (Endless, {}, None, "out_of_context")],
)
def test_an_episode_that_is_stopped_is_truncated(env, settings, turns, limit):
    trainer = grpo_trainer(playing(env, talkative_model(max_position_embeddings=128)), **settings)
    for each in trainer.rollout()[0]:
        assert each.reward == len(each.turns) == (turns or len(each.turns))
        assert [name for name, count in each.episode.counts.items() if count] == [limit] * bool(limit)
        assert len(each.turns[-1]) - 1 <= len(each.episode.unfinished_state) < 128


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_ppo_takes_a_truncated_episodes_value_from_the_state_after_it(critic, monkeypatch):
    from rlhf.algorithms import ppo

    seen, original = [], ppo.token_advantages
    monkeypatch.setattr(ppo, "token_advantages", lambda *given: seen.append(given) or original(*given))
    for env in (Dice, Endless(2)):
        rlhf.ppo(rlhf.PPOConfig(**SMALL, critic=critic, kl_coef=0, unfinished_penalty=0), **playing(env))
    (*_, terminated, _), (_, rewards, _, lengths, truncated, final_values) = seen[1::2]
    assert not terminated.any()
    assert truncated.all()
    assert final_values.count_nonzero() == len(lengths)
    assert [each.count_nonzero() for each in rewards.split(lengths.tolist())] == [2] * len(lengths)


class Echo:
    """Say the digit or the letters that were asked for, twice over."""

    def reset(self, seed=None, options=None):
        self.turn = 0
        return str(seed % 100), {}

    def step(self, text):
        self.turn += 1
        share = sum(map(str.isdigit, text)) / 4
        return "Again", share, self.turn == 2, False, {"is_success": True} if share > 0.7 else {}


def test_a_model_learns_and_the_verdict_rests_on_success():
    config = rlhf.GRPOConfig(steps=20, lr=1e-2, lora_rank=0, max_new_tokens=4, eval_limit=30, dtype="float32")
    summary = rlhf.grpo(config, **playing(Echo)).summary
    assert summary["verdict"]["outcome"] == "better"
    assert [each["figure"] for each in summary["verdict"]["comparisons"]] == ["success_rate", "reward"]
    assert summary["after"]["success_rate"] > 0.9


def test_an_episode_that_never_mentions_success_is_a_failure():
    before, after = ([{"reward": 0, "success_rate": each}] * 10 for each in (None, True))
    found = compare_replies(before, after, range(10))[0]
    assert (found.figure, found.before, found.after) == ("success_rate", 0, 1)


def test_eval_plays_the_runs_own_held_out_starts(capsys):
    shared = ["--env", "guess-the-number", "--max-new-tokens", "3", "--eval-limit", "8", "--dtype", "float32"]
    main(["grpo", "--model", save_model("tiny"), *shared, "--steps", "1", "--out", "run"])
    main(["eval", "--model", "run", "--baseline", "tiny", *shared, "--replies", "replies.jsonl"])
    assert "verdict" in json.loads(capsys.readouterr().out)
    logged = read_lines("run/evaluation/after.jsonl") + read_lines("run/evaluation/before.jsonl")
    assert [each["completion"] for each in read_lines("replies.jsonl")] == [each["completion"] for each in logged]


def test_a_gymnasium_id_keeps_its_arguments_and_its_time_limit():
    class Registered(GuessTheNumber, gymnasium.Env):
        pass

    gymnasium.register("Registered-v0", Registered, max_episode_steps=2, kwargs={"highest": 10000})
    trainer = grpo_trainer(playing("Registered-v0"))
    first = trainer.rollout()[0][0]
    assert "0 to 10000" in first.example.prompt[0]["content"]
    assert (len(first.turns), bool(first.episode.unfinished_state)) == (2, True)


BUGGY = """
class Game:
    steps = 0

    def reset(self, seed=None):
        return "Start", {}

    def step(self, text):
        Game.steps += 1
        return "End", len(text) / (Game.steps <= 12), True, False, {}
"""


def test_an_environments_bug_stops_the_run_saved_and_it_resumes_once_mended(capsys):
    Path("game.py").write_text(BUGGY)
    flags = ["--model", save_model("tiny"), "--env", "game.py:Game", "--prompts-per-step", "3", "--group-size", "4"]
    flags += ["--max-new-tokens", "4", "--steps", "2", "--eval-limit", "0", "--out", "run"]
    with pytest.raises(SystemExit) as stopped:
        main(["grpo", *flags])
    told = capsys.readouterr().err
    assert stopped.value.code == 2
    assert all(each in told for each in ("Saved step 1", "ZeroDivisionError", "game.py, line 10", "seed", "turn 1: "))
    Path("game.py").write_text(BUGGY.replace(" / (Game.steps <= 12)", ""))
    main(["grpo", *flags, "--resume"])
    assert "changed after step 1" in capsys.readouterr().err
    assert len(read_lines("run/metrics.jsonl")) == 2


def returning(start=("Go", {}), step=("End", 0, True, False, {})):
    return type("Faulty", (), {"reset": lambda *_, **__: start, "step": lambda *_: step})


class Unseeded(Dice):
    def reset(self, seed=None):
        return str(random.SystemRandom().random()), {}


@pytest.mark.parametrize(
    ("inputs", "told"),
    [
        (playing(returning(start="Go")), r"should return \(text, info\)"),
        (playing(returning(step=("End", 0, True, {}))), "terminated, truncated, info"),
        (playing(returning(step=("End", float("nan"), True, False, {}))), "finite number"),
        (playing("CartPole-v1"), "should be text"),
        (playing("guess-the-numbr"), "guess-the-number"),
        (playing(Unseeded), "starts differently"),
        (playing(lambda shared=Dice(): shared), "of its own"),  # noqa: B008
        (playing(Dice, data=[{"level": 1}]), "options"),
        (objects() | {"environment_factory": Dice, "env": Dice}, "not both"),
    ],
)
def test_mistakes_are_named(inputs, told):
    with pytest.raises(rlhf.UserError, match=told):
        grpo_trainer(inputs).rollout()


def test_another_reward_cannot_hide_a_fall_in_the_return():
    before, after = ([{"reward/return": paid, "reward": total}] * 10 for paid, total in ((0.5, 0.5), (0.2, 1.2)))
    assert [each.outcome for each in compare_replies(before, after, range(10))] == ["worse", "better"]


def test_rows_are_held_out_by_their_prompts_unless_those_are_all_alike():
    repeated = [{"id": number, "question": f"Why {number % 20}?"} for number in range(100)]
    data = grpo_trainer(playing(Endless, data=repeated), eval_limit=50).data
    plain = grpo_trainer(objects(data=repeated), eval_limit=50).data
    assert [each.columns["id"] for each in data.held_out] == [each.columns["id"] for each in plain.held_out]
    alike = [{"prompt": "Play", "target": number} for number in range(100)]
    assert len(grpo_trainer(playing(Endless, data=alike), eval_limit=50).data.held_out) == 10


def test_a_run_does_not_resume_in_another_game_of_the_same_class():
    def easy():
        return GuessTheNumber(3)

    def hard():
        return GuessTheNumber(999)

    rlhf.grpo(rlhf.GRPOConfig(**SMALL | {"steps": 1}, out="run"), **playing(easy))
    with pytest.raises(rlhf.UserError, match="its environment was easy"):
        rlhf.grpo(rlhf.GRPOConfig(**SMALL, out="run", resume=True), **playing(hard))


def test_an_episode_that_is_played_again_with_more_room_starts_as_it_did():
    trainer = grpo_trainer(playing(Dice))
    (group,) = trainer.collector.collect([trainer.data.train[0]], [(3,)], 4, 1.0)
    rows = trainer.collector.assess(group)
    again = trainer.collector.assess_again([trainer.data.train[0]] * 4, rows, 1.0, with_room=True)
    for row, first in zip(again, (each.turns[0].tokens for each in group), strict=True):
        assert row["completion_ids"][: len(first)] == first


def test_evaluation_holds_a_bounded_number_of_environments():
    made = []
    config = rlhf.EvalConfig(eval_limit=150, max_new_tokens=1)
    assert rlhf.evaluate(config, **playing(lambda: made.append(Dice()) or made[-1]))["rows"] == 150
    assert len(made) == 64

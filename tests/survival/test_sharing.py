"""A run folder that is given to someone holds no secret, and one that comes from someone runs no code."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from classic import api as classic_api
from classic.cli import main as classic
from classic.config import A2CConfig
from rlhf.cli import main
from tests.helpers import refusal
from tests.survival.jobs import RLHF
from tests.survival.processes import command

ENVIRONMENT = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

open("code-ran", "w").close()

class Own(CartPoleEnv):
    def __init__(self, level="easy", broken=False, **options):
        assert level in ("easy", "hard") and not broken, f"cannot log in with {options}"
        super().__init__()

gymnasium.register("Own-v0", Own, max_episode_steps=20)
"""
NAMES = ("refresh_token", "clientSecret", "pw", "login", "cookie", "connection", "note")
SECRETS = {name: f"hunter{number}" for number, name in enumerate(NAMES)} | {
    "pin": 913572468,
    "more": [{"a": "hunter9"}],
}


@pytest.fixture
def train(monkeypatch):
    Path("own_env.py").write_text(ENVIRONMENT)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield ["train", "a2c", "--env", "own_env:Own-v0", "--steps", "50", "--eval-episodes", "2", "--out", "run"]
    sys.modules.pop("own_env", None)


def download(monkeypatch):
    """The same files, in a place where the user has never run them."""
    shutil.copytree(".", place := Path.cwd().with_name(f"{Path.cwd().name}-downloaded"))
    monkeypatch.chdir(place)
    Path("code-ran").unlink()


def test_an_environment_beside_a_run_needs_the_users_say(train, monkeypatch, capsys):
    classic(train)
    classic(["eval", "run"])
    download(monkeypatch)
    for words in (["eval", "run"], ["train", "a2c", "--config", "run/config.json", "--out", "again"]):
        assert "add --env own_env:Own-v0" in refusal(classic, words, capsys)
    assert not Path("code-ran").exists()
    classic(["eval", "run", "--env", "own_env:Own-v0"])
    classic(["eval", "run"])


def test_a_reward_that_a_runs_config_names_needs_it_too(monkeypatch, capsys):
    Path("rewards.py").write_text(Path("rewards.py").read_text() + "\nopen('code-ran', 'w').close()")
    command([*RLHF["grpo"], "--steps", 1, "--out", "run"])
    main(["grpo", "--config", "run/config.json", "--out", "own"])
    download(monkeypatch)
    again = ["grpo", "--config", "run/config.json", "--out", "again"]
    assert "add --reward rewards.py:varying" in refusal(main, again, capsys)
    assert not Path("code-ran").exists()
    main([*again, "--reward", "rewards.py:varying"])


def test_only_arguments_that_are_known_to_be_safe_are_recorded(train, capsys):
    safe = {"level": "hard", "size": 3, "table": "pairs.jsonl"}
    words = [*train, "--env-kwargs", json.dumps(safe | SECRETS)]
    classic(words)
    classic([*words, "--resume", "--steps", "500"])
    stored = b"".join(file.read_bytes() for file in Path("run").rglob("*.*")) + capsys.readouterr().err.encode()
    assert b"hunter" not in stored
    assert b"913572468" not in stored
    assert json.loads(json.loads(Path("run/config.json").read_text())["env_kwargs"]).items() >= safe.items()
    assert "Give --env-kwargs again" in refusal(classic, ["eval", "run"], capsys)


class Shop(CartPoleEnv):
    def __init__(self, level="easy", login=""):
        super().__init__()


def test_a_secret_in_the_script_that_defines_the_environment_is_not_known_to_be_safe():
    arguments = json.dumps({"level": "easy", "login": "correct horse"})
    run = classic_api.train(A2CConfig(steps=50, eval_episodes=0, env_kwargs=arguments), env=Shop)
    assert (
        json.loads((run.path / "config.json").read_text())["env_kwargs"] == '{"level": "easy", "login": "<redacted>"}'
    )


def test_an_environment_that_fails_does_not_print_its_arguments(train, capsys):
    for failing in (train, ["train", "a2c", "--env", "CartPole-v1"]):
        told = refusal(classic, [*failing, "--env-kwargs", json.dumps({"broken": True} | SECRETS)], capsys)
        assert "broken" in told
        assert "hunter" not in told
        assert "913572468" not in told

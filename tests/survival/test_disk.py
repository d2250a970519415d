"""A disk that is full or read-only, and files that are damaged or hostile."""

import json
import os
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import rlhf
from classic.runtime.run.secrets import REDACTED, redact
from rlhf.cli import main
from tests.helpers import read_lines, refusal
from tests.rlhf.support import pairs
from tests.survival.jobs import RLHF, assert_identical, metrics, summary
from tests.survival.processes import Child, command

JOB = [*RLHF["sft"], "--save-every", 1, "--epochs", 2, "--resume", "--out"]


def checkpoints(run):
    return {path.name: path.read_bytes() for path in Path(run, "checkpoints").iterdir()}


def with_room_for(size, words):
    """The kernel refuses to write past this size, as it does on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    command(words)


@pytest.mark.parametrize(("steps", "failing"), [(4, "step-000000003.pt"), (2, "model")])
def test_a_full_disk_is_named_and_loses_no_checkpoint(steps, failing):
    command([*JOB, "run", "--steps", 2])
    earlier = checkpoints("run")
    child = Child(with_room_for, 30_000, [*JOB, "run", "--steps", steps])
    assert child.wait() == 1
    assert f"{failing}: " in child.output
    assert "File too large" in child.output
    assert "Traceback" not in child.output
    assert checkpoints("run") == earlier
    for run in ("run", "whole"):
        command([*JOB, run, "--steps", 4])
    assert_identical("run", "whole")


def test_a_disk_that_fills_at_the_tokenizer_or_at_stdout_is_named(monkeypatch, capsys):
    def fail(*_):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(type(AutoTokenizer.from_pretrained("tiny")), "save_pretrained", fail)
    with pytest.raises(SystemExit, match="1"):
        command([*JOB, "run", "--steps", 1])
    assert "Could not write run/model: No space left" in capsys.readouterr().err

    child = Child(with_room_for_no_output, ["rlhf", "data", "pairs.jsonl"])
    assert child.wait() == 1
    assert child.output.endswith("stopped: Could not write the output: No space left on device.\n")


def with_room_for_no_output(words):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    command(words)


def test_no_room_for_the_datas_table_is_named():
    child = Child(with_room_for, 1000, [*JOB, "run"])
    assert child.wait() == 1
    assert "TMPDIR" in child.output


def without_privileges(words):
    if os.getuid() == 0:  # root may write anywhere
        command([*JOB, "warm-up", "--steps", 1])  # and may be alone in reading Python's own files
        os.setuid(65534)
    command(words)


def test_a_read_only_folder_is_named_and_left_alone():
    command([*JOB, "run", "--steps", 2])
    earlier = checkpoints("run")
    for path in (*Path("run").rglob("*"), Path("run")):
        path.chmod(0o555)
    child = Child(without_privileges, [*JOB, "run", "--steps", 3])
    assert child.wait() == 2
    assert "Cannot write to run: Permission denied" in child.output
    assert checkpoints("run") == earlier


def test_a_damaged_checkpoint_gives_way_to_the_one_before(capsys):
    command([*JOB, "whole", "--steps", 4])
    command([*JOB, "run", "--steps", 3])
    os.truncate("run/checkpoints/step-000000003.pt", 1000)
    command([*JOB, "run", "--steps", 4])
    assert "Resuming from step 2" in capsys.readouterr().err
    assert_identical("run", "whole")


def test_the_best_checkpoint_is_kept_and_can_be_the_export():
    # At this rate the model soon learns its few rows by heart, and the held-out loss turns up.
    words = [*JOB, "run", "--lr", 0.03, "--lora-rank", 0, "--eval-every", 2, "--steps", 30]
    command(words)
    (best,) = (line for line in metrics("run") if line["step"] == summary("run")["best_step"] < 29)
    assert sorted(checkpoints("run")) == [f"step-{step:09d}.pt" for step in (best["step"], 29, 30)]
    assert summary("run")["after"]["loss"] != best["eval_loss"]

    command([*words, "--export-best"])
    assert summary("run")["after"]["loss"] == best["eval_loss"]
    command([*JOB, "next", "--model", "run", "--steps", 1])
    (unused,) = read_lines("next/evaluation/before.jsonl")  # The other held-out row picked the checkpoint.
    (same,) = (row for row in read_lines("run/evaluation/after.jsonl") if row["prompt"] == unused["prompt"])
    assert unused["scores"] == pytest.approx(same["scores"], abs=1e-4)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def test_a_checkpoint_or_a_model_never_runs_code(capsys):
    command([*JOB, "run", "--steps", 1])
    torch.save({"step": Payload()}, "run/checkpoints/step-000000001.pt")
    assert "more than tensors" in refusal(main, [*JOB[1:], "run"], capsys)
    Path("tiny/model.safetensors").unlink()
    Path("tiny/pytorch_model.bin").write_bytes(pickle.dumps(Payload(), 2))
    assert "Cannot load the model" in refusal(main, [*JOB[1:], "other"], capsys)
    assert not Path("code-ran").exists()


def test_a_models_own_code_runs_only_with_the_flag(capsys):
    Path("tiny/own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\npathlib.Path('code-ran').touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    Path("tiny/config.json").write_text(json.dumps(json.loads(Path("tiny/config.json").read_text()) | own))
    assert "--trust-remote-code" in refusal(main, [*JOB[1:], "run"], capsys)
    Path("settings.json").write_text('{"trust_remote_code": true}')
    assert "Only --trust-remote-code" in refusal(main, [*JOB[1:], "run", "--config", "settings.json"], capsys)
    assert not Path("code-ran").exists()

    Child(command, [*JOB, "run", "--steps", 1, "--trust-remote-code"]).succeed()
    assert Path("code-ran").exists()
    assert "trust" not in Path("run/config.json").read_text()


SECRET = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ('{"api_key": "abc", "max_tokens": 5}', f'{{"api_key": "{REDACTED}", "max_tokens": 5}}'),
        ('{"client": {"accessToken": "a\\"b"}}', f'{{"client": {{"accessToken": "{REDACTED}"}}}}'),
        ("https://me:pass@host/a@b?token=abc&n=1", f"https://{REDACTED}@host/a@b?token={REDACTED}&n=1"),
        (f"use {SECRET}.", f"use {REDACTED}."),
        *(
            (same, same)
            for same in ('{"eos_token": "</s>", "key": "C major"}', "me/data:main@train", "task-" + "a" * 40)
        ),
    ],
)
def test_what_counts_as_a_secret(given, recorded):
    assert redact(given) == recorded


def test_no_token_or_key_reaches_a_run_folder(monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("JUDGE_API_KEY", "an-ordinary-looking-key")
    config = rlhf.SFTConfig(model="tiny", steps=1, out="run", template_kwargs='{"note": "an-ordinary-looking-key"}')
    rlhf.sft(config, data=pairs(), tokenizer=AutoTokenizer.from_pretrained("tiny", token=SECRET))
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert SECRET.encode() not in stored
    assert b"ordinary-looking" not in stored
    assert "Give --template-kwargs again" in refusal(main, ["sft", "--config", "run/config.json"], capsys)

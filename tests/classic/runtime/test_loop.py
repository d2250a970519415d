"""The life of a run, with a trainer that only counts."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import rlhf
from classic.config import CONFIGS
from classic.runtime.config import RunConfig, flag
from classic.runtime.errors import RunStopped, UserError
from classic.runtime.help import descriptions, help_text
from classic.runtime.kernels import matmul
from classic.runtime.logging.progress import progress_display
from classic.runtime.logging.terminal import say
from classic.runtime.run.folder import claim
from classic.runtime.run.loop import train
from classic.runtime.run.trainer import Outcome, Trainer
from classic.runtime.verdict import no_verdict
from tests.helpers import read_lines


class Counting(Trainer):
    shown, last_step = ("total",), 6

    def __init__(self, at_step_four=lambda: None):
        self.setup, self.total, self.at_step_four = {}, 0, at_step_four

    def train_step(self):
        self.step += 1
        self.total += self.step
        if self.step == 4:
            self.at_step_four()
        return Outcome({"total": self.total, "loss": float("nan")})

    def evaluate(self):
        return Outcome({"total": self.total})

    def merit(self, evaluation):
        return evaluation.metrics["total"]

    def verdict(self, before, after):
        return no_verdict("it only counts")

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def export(self, folder):
        folder.mkdir()


def run(at_step_four=lambda: None, **settings):
    return train("count", RunConfig(out="run", **settings), lambda: Counting(at_step_four))


def assert_resumes_to_the_right_end():
    summary = run(resume=True).summary
    assert [line["total"] for line in read_lines("run/metrics.jsonl")] == [1, 3, 6, 10, 15, 21]
    assert (summary["before"], summary["after"]) == ({"total": 0}, {"total": 21})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(number):
    with pytest.raises(RunStopped, match="Saved step 4") as stopped:
        run(lambda: os.kill(os.getpid(), number))
    assert stopped.value.exit_status == 128 + number
    assert not Path("run/summary.json").exists()
    assert_resumes_to_the_right_end()


@pytest.mark.parametrize("save_every", [0, 2])
def test_steps_after_the_last_checkpoint_are_logged_once(save_every):
    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0, save_every=save_every)
    assert_resumes_to_the_right_end()


def test_a_full_disk_loses_no_checkpoint(monkeypatch):
    def fail(_, file):
        file.write(b"half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunStopped, match="No space left"):
        run(lambda: patch.setattr(torch, "save", fail), save_every=1)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000000002.pt", "step-000000003.pt"]
    assert_resumes_to_the_right_end()


def test_two_runs_cannot_share_a_folder():
    with claim("count", RunConfig(out="run")), pytest.raises(UserError, match="Another run"):
        run()


def test_a_users_own_files_in_the_folder_are_safe():
    Path("run/model").mkdir(parents=True)
    with pytest.raises(UserError, match="already holds"):
        run(resume=True)
    assert Path("run/model").is_dir()


def test_a_run_from_a_later_release_is_refused():
    run()
    Path("run/config.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        run(resume=True)


def test_logs_are_strict_json():
    assert read_lines(run().path / "metrics.jsonl")[0]["loss"] is None


def test_text_cannot_drive_the_terminal(capsys):
    say("a\x1b[2Jb\u202e")
    assert capsys.readouterr().err == "a\\x1b[2Jb\\u202e\n"


def test_the_fast_linear_equals_torchs_to_the_second_derivative():
    torch.manual_seed(0)
    operands = [torch.randn(shape).div_(16).requires_grad_() for shape in ((2, 70, 256), (200, 256), (200,))]

    def derivatives(linear):
        output = linear(*operands)
        first = torch.autograd.grad(output.sin().sum(), operands, create_graph=True)
        return output, first, torch.autograd.grad(sum(each.square().mean() for each in first), operands)

    assert_close(derivatives(matmul.linear), derivatives(torch.nn.functional.linear), atol=1e-3, rtol=1e-4)
    assert_close(
        matmul.frozen_linear(*(each.detach() for each in operands[1:]))[0](operands[0].detach()),
        matmul.linear(*operands).detach(),
    )


def test_a_finished_run_without_its_checkpoints_is_not_started_again():
    shutil.rmtree(run().path / "checkpoints")
    with pytest.raises(UserError, match="has finished"):
        run(resume=True)
    assert len(read_lines("run/metrics.jsonl")) == 6


def test_a_slow_first_step_does_not_enter_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(
        "classic.runtime.logging.progress.time", SimpleNamespace(monotonic=iter([0, 600, 605]).__next__)
    )
    with progress_display(0, 12, visible=True) as show:
        show(1, {"loss": 2})
        show(2, {"loss": 1})
    assert capsys.readouterr().err.splitlines() == ["step 1/12  loss 2", "step 2/12  loss 1  0:00:50 left"]


def test_errors_name_flags_on_the_command_line_and_keywords_in_python(capsys):
    message = "Add --resume, --lora-rank 0, --columns a=b or --dtype float32. Raise --lr instead of '--lr' or --other."
    assert str(UserError(message)) == (
        "Add `resume=True`, `lora_rank=0`, `columns=['a=b']` or `dtype='float32'`. "
        "Raise `lr` instead of '--lr' or --other."
    )
    with pytest.raises(SystemExit), rlhf.friendly_errors():
        raise UserError(message)
    assert capsys.readouterr().err == f"error: {message}\n"


@pytest.mark.parametrize(
    "settings", [rlhf.GRPOConfig, rlhf.PPOConfig, rlhf.RewardConfig, rlhf.EvalConfig, *CONFIGS.values()]
)
def test_help_describes_every_setting_under_a_topic(settings):
    assert all(descriptions(settings).values())
    assert all(flag(name) in help_text(settings, {}, "prog") for name in descriptions(settings))
    assert "hardware:\n  --device" in help_text(settings, {}, "prog")

"""The manual's code runs, with tiny models under the real ones' names, and what it mentions exists."""

import dataclasses
import io
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

import classic.cli
import classic.config
import rlhf.cli
import rlhf.config
from benchmarks.tiny import tiny_tokenizer
from classic.runtime.config import flag
from tests.helpers import ROOT, write_lines
from tests.rlhf.support import pairs, save_model, talkative_model, tiny_classifier
from tests.rlhf.templates import tokenizer_for

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "data/README.md"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ONLINE = "--steps 1 --prompts-per-step 2 --max-new-tokens 4 --eval-limit 2"
SHORTER = {
    "rlhf grpo": _ONLINE,
    "rlhf ppo": _ONLINE,
    "rlhf eval": "--max-new-tokens 4 --eval-limit 2",
    **dict.fromkeys(["rlhf reward", "rlhf sft", "rlhf dpo"], "--steps 1 --eval-limit 4"),
    "classic train": "--steps 300 --eval-episodes 1",
    "classic eval": "--episodes 1",
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def write_a_users_files(with_tools):
    tokenizer = tokenizer_for("qwen2_5") if with_tools else tiny_tokenizer()
    for name in (MODEL, "distilbert/distilgpt2"):
        save_model(name, talkative_model(max_position_embeddings=4096, vocab_size=len(tokenizer)), tokenizer)
    save_model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", tiny_classifier("llama", ("NEGATIVE", "POSITIVE"))
    )
    rows = [",".join(row.values()) for row in pairs(20)]
    Path("my_pairs.csv").write_text("\n".join(["prompt,chosen,rejected", *rows]))
    write_lines("replies.jsonl", [{"prompt": "1 + 1?", "completion": "2", "answer": "2"}])
    write_lines("new_prompts.jsonl", [{"prompt": "Why?"}])
    Path("data").symlink_to(ROOT / "data")


def run_commands(script, monkeypatch):
    """Ours, in this process. Those after a launcher run without it, and other programs not at all."""
    for line in script.replace("\\\n", " ").replace("$MODEL", MODEL).splitlines():
        words = shlex.split(re.sub(r"^(torchrun|accelerate) .* -m (?=rlhf )", "", line), comments=True)
        if words and words[0] in ("rlhf", "classic") and "validate" not in words and "--seeds" not in words:
            monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
            flags = [word for word in words[1:] if word != "--fsdp"] + SHORTER.get(" ".join(words[:2]), "").split()
            {"rlhf": rlhf.cli, "classic": classic.cli}[words[0]].main(flags)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, monkeypatch):
    write_a_users_files(with_tools=page.name == "agents.md")
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "sh":
            run_commands(code, monkeypatch)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
            monkeypatch.syspath_prepend(Path.cwd())
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)", text):
        assert (page.parent / target).exists()
        assert not anchor or f"# {anchor}\n".replace("-", " ") in (page.parent / target).read_text(
            "utf-8"
        ).lower().replace("-", " ")
    configs = [each for module in (classic.config, rlhf.config) for each in vars(module).values()]
    names = {field.name for each in configs if dataclasses.is_dataclass(each) for field in dataclasses.fields(each)}
    others = {
        "--help",
        "--version",
        "--config",
        "--gsm8k",
        "--peer-micro-batch",
        "--peer-precision",
        "--nnodes",
        "--cpu",
        "--num",
    }
    known = {flag(prefix + name) for name in names for prefix in ("", "no_")} | others
    assert set(re.findall(r"`(--[a-z][a-z0-9-]*)", text)) <= known


def test_the_api_reference_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/build_api.py"))["page"]
    assert (ROOT / "docs/api.md").read_text("utf-8") == "\n".join(page()) + "\n", "Run python docs/build_api.py."


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(each.parent.relative_to(ROOT).parts)
        for top in ("classic", "rlhf")
        for each in (ROOT / top).rglob("*.py")
    }
    assert set(listed) == found | {"rlhf.bundled", "rlhf.recipes"}

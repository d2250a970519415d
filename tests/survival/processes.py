"""Real processes that start quickly: they are forked from a server that has already imported torch."""

import itertools
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

from classic.cli import main as classic
from rlhf.cli import main as rlhf

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(f"rlhf.algorithms.{name}" for name in ("grpo", "ppo", "reward", "sft", "dpo")),
        "classic.trainer",
        "tests.rlhf.support",
        "transformers.models.llama.modeling_llama",
        "torch._dynamo",
    ]
)
_NUMBERS = itertools.count()
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def command(words):
    {"rlhf": rlhf, "classic": classic}[words[0]]([str(word) for word in words[1:]])


class Child:
    def __init__(self, function, *args, **environment):
        self.log = Path(f"child-{next(_NUMBERS)}.log")
        self.process = _FORKS.Process(target=_run, args=(function, args, environment, self.log), daemon=True)
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    def wait(self):
        """Its exit status."""
        self.process.join(240)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"It hangs. {self.output}")
        return self.process.exitcode

    def succeed(self):
        assert self.wait() == 0, self.output

    def run_until(self, condition):
        """Returns whether the condition came true while it was still running."""
        while self.process.is_alive():
            if condition():
                return True
            time.sleep(0.0002)
        return False

    def signal(self, number):
        os.kill(self.process.pid, number)


def ranks(function, *args, count=2):
    """Processes with the environment that torchrun would give them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return [Child(function, *args, **shared, **LOOPBACK, RANK=rank, LOCAL_RANK=rank) for rank in range(count)]


def succeed(children):
    statuses = [child.wait() for child in children]
    assert not any(statuses), "\n".join(child.output for child in children)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(function, args, environment, log):
    os.environ.update({name: str(value) for name, value in environment.items()})
    file = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)
    function(*args)

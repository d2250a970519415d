"""The `classic` command."""

import json
import sys
from collections.abc import Sequence

from classic import api
from classic.config import CONFIGS, EvalConfig, ValidateConfig
from classic.presets import config_class, preset_for
from classic.runtime.cli import dispatch, named_positionals, parse_flags, report_command
from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import print_results, say


def train(args: list[str]) -> None:
    """Train an algorithm on an environment."""
    if not args or args[0].startswith("-"):
        usage = f"usage: classic train ALGO --env ID [--help]\nALGO is one of: {' '.join(CONFIGS)}"
        if not {"-h", "--help"} & set(args):
            raise UserError(usage)
        print(usage)
        return
    algorithm, *flags = args
    settings, prog = config_class(algorithm), f"classic train {algorithm}"
    config = parse_flags(settings, flags, prog=prog)
    if preset := preset_for(algorithm, config.env):
        config = parse_flags(settings, flags, prog=prog, **preset)
        say(f"Preset for {config.env}: {', '.join(f'{name} {getattr(config, name)}' for name in preset)}.")
    api.train(config)


def evaluate(args: list[str]) -> None:
    """Play a run's greedy policy."""
    config = parse_flags(EvalConfig, named_positionals("--run", args), prog="classic eval")
    print_results([json.dumps(api.evaluate(config))])


def validate(args: list[str]) -> None:
    """Check that algorithms learn, over several seeds."""
    config = parse_flags(ValidateConfig, named_positionals("--algorithms", args), prog="classic validate")
    failed = False
    for verdict in api.validate(config):
        print_results([verdict])
        failed |= not verdict.passed
    if failed:
        sys.exit(1)


def main(args: Sequence[str] | None = None) -> None:
    dispatch(
        "classic", {"train": train, "eval": evaluate, "validate": validate, "report": report_command("classic")}, args
    )

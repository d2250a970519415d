"""What the two commands and the recipes share: flags from dataclasses, and errors without tracebacks."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import tyro

from classic.runtime.config import (
    RECORD_KEYS,
    ReportConfig,
    Settings,
    check_not_redacted,
    flag,
    read_record,
    read_settings,
)
from classic.runtime.errors import RunStopped, UserError, on_command_line
from classic.runtime.help import help_text
from classic.runtime.logging.terminal import discard, print_results, say
from classic.runtime.report import write_report
from classic.runtime.run.trust import check_trusted

Command = Callable[[list[str]], None]
_MAY_NAME_CODE = ("env", "tools", "reward", "judge")


def parse_flags[SettingsT: Settings](
    settings: type[SettingsT], args: Sequence[str] | None = None, *, prog: str | None = None, **defaults: Any
) -> SettingsT:
    """Settings from the command line. Flags win over `--config FILE`, which wins over `defaults`."""
    file_flag = argparse.ArgumentParser(prog, add_help=False, allow_abbrev=False)
    file_flag.add_argument("--config", type=Path)
    found, rest = file_flag.parse_known_args(args)
    if found.config:
        defaults |= read_settings(found.config, settings)
    if {"-h", "--help"} & set(rest):
        print_results([help_text(settings, defaults, prog)])
        sys.exit(0)
    default = settings(**defaults) if defaults else tyro.MISSING_NONPROP
    config = tyro.cli(settings, args=_merge_repeats(rest), prog=prog, default=default)
    for name, value in vars(config).items():
        check_not_redacted(name, value)
    if found.config and _is_of_a_run(found.config):
        typed = {arg.partition("=")[0] for arg in rest}
        for name in _MAY_NAME_CODE:
            if hasattr(config, name) and flag(name) not in typed:
                check_trusted(name, getattr(config, name), found.config)
    return config


def _is_of_a_run(file: Path) -> bool:
    """And not a file of settings that the user wrote."""
    has_logs = file.name == "config.json" and any(file.with_name(name).exists() for name in ("metrics.jsonl", "model"))
    return has_logs or not read_record(file).keys().isdisjoint(RECORD_KEYS)


def named_positionals(flag: str, args: list[str]) -> list[str]:
    """Let the first arguments stand for a flag's values, as in `classic eval RUN`."""
    return [flag, *args] if args and not args[0].startswith("-") else args


def _merge_repeats(args: list[str]) -> list[str]:
    """Read `--reward a --reward b` as `--reward a b`; the parser alone would drop `a` without a word."""
    others: list[str] = []
    lists: dict[str, list[str]] = {}
    into = others
    for arg in args:
        name, _, value = arg.partition("=")
        if name in ("--reward", "--judge", "--columns", "--log-with"):
            into = lists.setdefault(name, [name])
            into += [value] if value else []
            continue
        if arg.startswith("-"):
            into = others
        into.append(arg)
    return [*others, *(arg for merged in lists.values() for arg in merged)]


@contextmanager
def friendly_errors() -> Iterator[None]:
    """Turn a user's mistake into a short message and exit status 2."""
    outside = on_command_line.set(True)
    try:
        yield
    except BrokenPipeError:
        discard(sys.stdout)
        sys.exit(128 + 13)  # as if by SIGPIPE
    except (UserError, RunStopped) as error:
        stopped = isinstance(error, RunStopped)
        say(f"{'stopped' if stopped else 'error'}: {error}", from_any_process=True)
        sys.exit(getattr(error, "exit_status", 2))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        on_command_line.reset(outside)


def report_command(package: str) -> Command:
    def report(args: list[str]) -> None:
        """Write report.html for one run, or several side by side."""
        config = parse_flags(ReportConfig, named_positionals("--runs", args), prog=f"{package} report")
        print_results([write_report(config)])

    return report


def dispatch(prog: str, commands: Mapping[str, Command], args: Sequence[str] | None) -> None:
    """Run the command that the first argument names."""
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(prog, epilog=f"`{prog} COMMAND --help` lists a command's flags.")
    parser.add_argument(
        "--version",
        action="version",
        version=f"tandem-rl {metadata.version('tandem-rl')}" if "--version" in args else "",
    )
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in commands.items():
        choices.add_parser(name, help=command.__doc__)
    chosen = parser.parse_args(args[:1]).command
    with friendly_errors():
        commands[chosen](args[1:])

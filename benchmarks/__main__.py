"""python -m benchmarks [ROW...]: run the named rows, or all but the GPU's, on an otherwise idle machine."""

import sys
from typing import Annotated

import tyro

from benchmarks import classic_rl, grpo, offline, ppo, tools
from benchmarks.harness import Options, compare

ROWS = grpo.ROWS | tools.ROWS | offline.ROWS | ppo.ROWS | classic_rl.ROWS


def main(
    rows: Annotated[tuple[str, ...], tyro.conf.Positional] = (),
    *,
    options: tyro.conf.OmitArgPrefixes[Options],
) -> None:
    """Print each row's ratio to its peer, with both sides' rate, whole time and peak memory."""
    if unknown := set(rows) - ROWS.keys():
        sys.exit(f"There is no row {min(unknown)!r}. The rows are: {', '.join(ROWS)}.")
    for name in rows or [each for each in ROWS if each != grpo.ONLY_IF_NAMED]:
        print(compare(name, ROWS[name], options), flush=True)


if __name__ == "__main__":
    tyro.cli(main)

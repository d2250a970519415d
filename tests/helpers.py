import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def without_times(metrics):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics]


def refusal(main, args, capsys):
    """The message of a command that must exit with status 2."""
    with pytest.raises(SystemExit) as stopped:
        main([str(arg) for arg in args])
    assert stopped.value.code == 2
    return capsys.readouterr().err

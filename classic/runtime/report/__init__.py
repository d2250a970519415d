"""report.html: one file with no script and no link, drawn from what is in run folders."""

from pathlib import Path

from classic.runtime.config import ReportConfig
from classic.runtime.errors import UserError

SIGNATURE = '<meta name="generator" content="tandem-rl">'


def write_report(config: ReportConfig) -> Path:
    """Write the report of one run, or of several side by side, and return its path."""
    from classic.runtime.report.page import render
    from classic.runtime.report.runs import find_runs
    from classic.runtime.system.files import replacing  # not at the top: --help needs none of these

    folders = [Path(each).expanduser() for each in config.runs]
    page = render(find_runs(folders))
    path = Path(config.out).expanduser() if config.out else (folders[0] if len(folders) == 1 else Path())
    if path.is_dir():
        path /= "report.html"
    if path.exists() and SIGNATURE.encode() not in path.read_bytes():
        raise UserError(f"{path} exists and is not a report. Move it, or choose another --out.")
    with replacing(path, contested=True) as scratch:  # the run itself may be writing it
        scratch.write_text(page, "utf-8", "replace")
    return path

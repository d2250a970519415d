"""Fill the page's template. Everything put into it is escaped."""

import json
import re
from collections.abc import Sequence
from functools import cache

import jinja2

from classic.runtime.logging.terminal import number, printable
from classic.runtime.report import SIGNATURE
from classic.runtime.report.curves import curves
from classic.runtime.report.diagnostics import diagnostics
from classic.runtime.report.examples import Examples
from classic.runtime.report.ranking import rankings
from classic.runtime.report.runs import Family

MOST_CHARACTERS = 4000


def render(families: Sequence[Family]) -> str:
    runs = [run for family in families for run in family.runs]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len({json.dumps(run.settings.get(name)) for run in runs}) > 1]
    page = _template().render(
        signature=SIGNATURE,
        families=families,
        runs=runs,
        charts=curves(families),
        rankings=rankings(families),
        settings=differing if len(runs) > 1 else list(names),
        diagnostics=diagnostics,
        examples_of=Examples.of,
    )
    return printable(page)


def _excerpt(text: str) -> str:
    """An episode's messages are shortened one by one, so that every turn is shown."""
    return "".join(map(_shortened, re.split(r"(?=\n\n\[(?:assistant|tool|user)\] )", text)))


def _shortened(text: str) -> str:
    if (extra := len(text) - MOST_CHARACTERS) > 0:
        half = MOST_CHARACTERS // 2
        text = f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}"
    return text.replace("\r\n", "\n")


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("classic.runtime", "report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "excerpt": _excerpt}
    return environment.get_template("page.html")

"""Model-free deep RL on gymnasium, from TD(0) to SAC. The configs are in `classic.config`."""

from classic.api import evaluate, load, train, validate
from classic.config import EvalConfig, ValidateConfig
from classic.presets import configure
from classic.runtime.config import ReportConfig
from classic.runtime.errors import StopTraining, UserError
from classic.runtime.report import write_report as report

__all__ = [
    "EvalConfig",
    "ReportConfig",
    "StopTraining",
    "UserError",
    "ValidateConfig",
    "configure",
    "evaluate",
    "load",
    "report",
    "train",
    "validate",
]

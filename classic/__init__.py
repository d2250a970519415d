"""Model-free deep RL on gymnasium, from TD(0) to SAC. The configs are in `classic.config`."""

from classic.api import evaluate, load, train, validate
from classic.config import EvalConfig, ValidateConfig
from classic.presets import configure
from classic.runtime.errors import UserError

__all__ = ["EvalConfig", "UserError", "ValidateConfig", "configure", "evaluate", "load", "train", "validate"]

"""What a trainer is built from. docs/extending.md shows a new one."""

from rlhf.training.batch import Batch
from rlhf.training.engine import Engine, Loss
from rlhf.training.offline import OfflineTrainer
from rlhf.training.online import OnlineTrainer
from rlhf.training.pairs import PairTrainer

__all__ = ["Batch", "Engine", "Loss", "OfflineTrainer", "OnlineTrainer", "PairTrainer"]

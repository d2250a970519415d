"""Training rows and held-out rows. No held-out prompt is one that any model in the run has been trained on."""

from collections.abc import Callable

import numpy as np

from classic.runtime.errors import UserError
from classic.runtime.logging.terminal import note
from classic.runtime.run.resuming import earlier_record
from rlhf.config import TrainConfig
from rlhf.data import version_1
from rlhf.data.columns import Columns
from rlhf.data.example import Kind
from rlhf.data.intake import read_table
from rlhf.data.sources import DataSource, find_splits
from rlhf.data.table import ExampleTable

DEFAULT_SHARE = 0.1
# Where each prompt has many rows, a few prompts would fill --eval-limit, and leave a later stage too few.
_ENOUGH_PROMPTS = 200

Seen = Callable[[ExampleTable], np.ndarray]
"""Which rows have a prompt that an earlier stage was trained on."""


def load_tables(
    config: TrainConfig,
    kind: Kind,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    seen: Seen = lambda table: np.zeros(len(table), bool),
) -> tuple[ExampleTable, ExampleTable]:
    """The training rows and the held-out ones."""
    train, test = read_splits(config, kind, data, eval_data)
    if version_1.made(earlier_record(config)):
        return version_1.split(train, test, config.eval_limit)
    if config.eval_limit == 0:
        return train, ExampleTable.of([])
    if test is None:
        return _hold_out(train, seen(train), config)
    if config.eval_share:
        note("There is a test split, so --eval-share is not used.")

    held_out = without_trained(test, seen(test)).select(slice(config.eval_limit))
    if (overlap := train.shares_prompts_with(held_out)).all():
        return train, without_trained(held_out, held_out.shares_prompts_with(train))
    if overlap.any():
        note(f"Left out of training: {overlap.sum():,} rows whose prompt is among the held-out ones.")
    return train.select(~overlap), held_out


def read_splits(
    config: TrainConfig, kind: Kind, data: DataSource | None = None, eval_data: DataSource | None = None
) -> tuple[ExampleTable, ExampleTable | None]:
    """The training split, and the test split if there is one and it is wanted."""
    columns = Columns(config.columns)
    train_split, test_split = find_splits(config.data if data is None else data, kind, columns, "--data")
    if train_split is None:
        raise UserError("--data has a test split, but no train split.")
    train = read_table(train_split, kind, config)
    if config.eval_limit == 0:
        return train, None
    if (eval_source := config.eval_data if eval_data is None else eval_data) is not None:
        only_split, test_split = find_splits(eval_source, kind, columns, "--eval-data")
        test_split = test_split or only_split
    return train, read_table(test_split, kind, config) if test_split else None


def without_trained(table: ExampleTable, is_trained: np.ndarray) -> ExampleTable:
    """Where that would leave nothing, all rows stay. They can be measured, but give no verdict."""
    if is_trained.all():
        note("Every prompt to be evaluated on is also trained on, so there can be no verdict.")
        return table
    if is_trained.any():
        note(f"Left out of the evaluation: {is_trained.sum():,} of {len(table):,} rows, whose prompts were trained on.")
    return table.select(~is_trained)


def _hold_out(table: ExampleTable, is_trained: np.ndarray, config: TrainConfig) -> tuple[ExampleTable, ExampleTable]:
    """The choice follows the prompts' hashes and not the seed, so that runs are judged on the same rows."""
    keys, counts = np.unique(table.prompt_keys, return_counts=True)
    wanted = min(max(1, round((config.eval_share or DEFAULT_SHARE) * len(keys))), len(keys) - 1)
    if (is_new := ~np.isin(keys, table.prompt_keys[is_trained])).any():
        keys, counts = keys[is_new], counts[is_new]
    if not config.eval_share:
        enough = int(np.searchsorted(counts.cumsum(), config.eval_limit)) + 1
        wanted = min(wanted, max(enough, min(config.eval_limit, _ENOUGH_PROMPTS)))
    is_held = np.isin(table.prompt_keys, keys[:wanted])
    held_out = table.select(is_held)

    note(f"There is no test split, so {len(held_out):,} rows are held out, by prompt.")
    if not is_new.any():
        note("An earlier stage was trained on every prompt, so there can be no verdict. Give --eval-data.")
    elif wanted > len(keys):
        note(f"That is all of the {len(keys):,} prompts that no earlier stage was trained on.")
    if len(held_out) > config.eval_limit:
        note(f"{config.eval_limit:,} of them are evaluated on. --eval-limit sets that.")
    return table.select(~is_held), _spread_over_prompts(held_out, config.eval_limit)


def _spread_over_prompts(table: ExampleTable, limit: int) -> ExampleTable:
    """Each prompt's first row, then each one's second, and so on up to the limit."""
    order = np.argsort(table.prompt_keys, kind="stable")
    keys = table.prompt_keys[order]
    place_in_prompt = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return table.select(np.sort(order[np.argsort(place_in_prompt, kind="stable")[:limit]]))

"""Which share of an epoch a process reads, and whether all the ranks share out the same epoch."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from ndspark.ml.data.loader import TableLoader
from ndspark.ml.trainers import CallingTrainer
from ndspark.spark_ext.errors import UserError

_WHOLE_TABLE = {"rank": 0, "world_size": 1}
# For each table and choice of its rows, the different orders in which this process has opened it.
_orders_by_source: dict[str, list[str]] = {}


class RankChoice:
    """Follows the user's `rank` and `world_size`, or else the process group's, once it runs."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._group = _process_group_ranks() or _WHOLE_TABLE
        self._user = {
            name: settings[name] for name in _WHOLE_TABLE if settings.get(name) is not None
        }
        self._was_compared = False
        self._refusal: str | None = None

    @property
    def ranks(self) -> dict[str, int]:
        """The values of `rank` and `world_size`."""
        return self._group | self._user

    def apply(self, loader: TableLoader, trainer: CallingTrainer) -> None:
        """Give the loader the rank that suits the process group and the trainer."""
        self._group = _process_group_ranks() or self._group
        world_size = self.ranks["world_size"]
        is_whole_group = world_size == self._group["world_size"]
        loader.set_rank(**(_WHOLE_TABLE if trainer.shards_rows and is_whole_group else self.ranks))
        if world_size > 1 and not self._was_compared and not torch.utils.data.get_worker_info():
            self._was_compared = True
            difference = loader.compare_copies()
            self._refusal = difference.refusal
            if is_whole_group and not self._refusal and (store := _process_group_store()):
                self._refusal = _compare_with_group(store, loader, difference.in_values)

    def check_same_epoch(self, trainer: CallingTrainer) -> None:
        """Refuse a pass if the ranks would share out different rows, or a different order."""
        if self._refusal and not trainer.dispatches_batches:  # A dispatcher reads on one rank.
            raise UserError(self._refusal)


def _process_group_ranks() -> dict[str, int] | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}


def _process_group_store() -> Any:
    group = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    return None if group is None else group.get_group_store()


def _compare_with_group(store: Any, loader: TableLoader, has_random_values: bool) -> str | None:
    """Say how this rank's epoch differs from that of the first rank to open the same source.

    The first leaves a note in the group's store. Nobody waits, so a rank may open a table alone.
    """
    options, plan = loader.options, loader.plan
    name = "a DataFrame" if loader.has_dataframe else plan.uri
    choice = (options.filter, options.part, options.key, options.balance, options.shuffle)
    source = str((name, loader.column_names, *map(str, choice)))
    order: dict[str, Any] = {"rows": loader.rows, "version": plan.version}
    if not has_random_values:
        order["fingerprint"] = plan.fingerprint
    if options.shuffle:
        order |= {"seed": options.seed, "memory_mb": options.memory_mb}
    ours = json.dumps(order)
    orders = _orders_by_source.setdefault(source, [])
    if ours not in orders:
        orders.append(ours)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # A store may outlive its workers.
    key = f"ndspark/{attempt}/{source}/{orders.index(ours)}"
    theirs = store.compare_set(key, "", ours).decode()
    if theirs == ours:
        return None
    return (
        f"this rank opened {name} with {ours}, but another with {theirs}, so they would repeat "
        "some rows and lose others. Give all ranks the same seed and memory_mb, and one version of "
        "one table. If each rank has rows of its own, pass rank=0 and world_size=1."
    )

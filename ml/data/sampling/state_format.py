"""A loader's position as a state: a dict that fits JSON, and is checked when it is loaded.

Users store these dicts in their checkpoints, so the keys must never change.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ndspark.ml.data.options import LoaderOptions, whole_number
from ndspark.ml.data.sampling.shards import EpochShard, Spans, positions_at, total_length
from ndspark.spark_ext.errors import UserError

# Version 2 adds the key "step", and version 3 adds "left" and "balance". A state is written in the
# lowest version that holds it, so that older releases can read as many states as possible.
STATE_VERSION = 3
_REQUIRED_KEYS = {
    *("uri", "table", "table_version", "columns", "filter"),
    *("shuffle", "seed", "memory_mb", "remainder"),
    *("rank", "world_size", "batch_size", "worker", "epoch", "rows_done"),
}

SavedState = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # one state, or one from each rank


@dataclass(frozen=True)
class TableIdentity:
    """What a state must know about the table that a loader has opened."""

    uri: str
    fingerprint: str
    version: int | None
    columns: list[str]
    rows: int  # in a whole epoch, of all ranks together


@dataclass
class PassPosition:
    """How far one process is in a pass, which is one iteration over a loader."""

    epoch: int
    shard: EpochShard
    # If other shards began this epoch, the positions that they left. The pass covers only those.
    remaining: Spans | None = None
    rows_done: int = 0  # of this shard's share

    def spans(self, epoch_rows: int) -> Spans:
        """Return the positions of the epoch that all the shards of this pass cover together."""
        return (range(epoch_rows),) if self.remaining is None else self.remaining

    def share(self, epoch_rows: int) -> range:
        """Return this shard's whole share, done or not, as indices into `spans`."""
        return self.shard.share(total_length(self.spans(epoch_rows)))

    def unread(self, epoch_rows: int) -> Iterator[int]:
        """Return the positions in the whole epoch of the rows that this shard has yet to give."""
        indices = self.share(epoch_rows)[self.rows_done :]
        return itertools.chain.from_iterable(positions_at(self.spans(epoch_rows), [indices]))


def to_state(
    position: PassPosition, table: TableIdentity, options: LoaderOptions
) -> dict[str, Any]:
    shard = position.shard
    state = {
        "version": 1,
        **_describe_setup(table, options),
        "remainder": "drop" if shard.drops_remainder else "uneven",
        "rank": shard.rank,
        "world_size": shard.world_size,
        "batch_size": shard.batch_size,
        "worker": [shard.worker, shard.workers],
        "epoch": position.epoch,
        "rows_done": position.rows_done,
    }
    if shard.rows_per_step:
        state["step"] = shard.rows_per_step
        state["version"] = 2
    if position.remaining is not None:
        state["left"] = [[span.start, span.stop] for span in position.remaining]
    if "left" in state or "balance" in state:
        state["version"] = 3
    return state


def from_state(state: Any, table: TableIdentity, options: LoaderOptions) -> PassPosition:
    """Return the position in a state, or refuse one that is damaged or is of another order."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise UserError("this is not a loader's state. Pass what state_dict() returned.")
    if state["version"] not in range(1, STATE_VERSION + 1):
        raise UserError(
            f"the state has version {state['version']!r}, but this ndspark reads up to "
            f"version {STATE_VERSION}. Upgrade ndspark."
        )
    required = _REQUIRED_KEYS | {"step"} if state["version"] == 2 else _REQUIRED_KEYS
    if missing := required - state.keys():
        raise UserError(f"the state is damaged: it lacks {', '.join(sorted(missing))}.")
    _check_same_setup(state, _describe_setup(table, options))
    position = PassPosition(
        epoch=_parse_number("epoch", state["epoch"]),
        rows_done=_parse_number("rows_done", state["rows_done"]),
        shard=_parse_shard(state),
        remaining=_parse_remaining(state.get("left"), table.rows),
    )
    share_rows = len(position.share(table.rows))
    if position.rows_done > share_rows:
        raise UserError(f"the state is damaged: {position.rows_done} of {share_rows} rows done.")
    return position


def _describe_setup(table: TableIdentity, options: LoaderOptions) -> dict[str, Any]:
    """Return the entries of a state that say which rows an epoch has, and in what order."""
    setup: dict[str, Any] = {
        "uri": table.uri,
        "table": table.fingerprint,
        "table_version": table.version,
        "columns": sorted(table.columns),
        "filter": None if options.filter is None else str(options.filter),
        "shuffle": options.shuffle,
        "seed": options.seed,
        "memory_mb": options.memory_mb,
        "remainder": "uneven" if options.remainder == "uneven" else "drop",
    }
    if options.part:
        setup["part"] = list(options.part)
        setup["key"] = options.key
    if options.balance is not None:
        setup["balance"] = options.balance
    return setup


def _check_same_setup(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    # The fingerprint covers the live rows, and so the filter and the part as well.
    if saved["table"] != current["table"]:
        advice = "Resume with the same table, filter and part"
        if saved["table_version"] not in (None, current["table_version"]):
            advice += f", and version={saved['table_version']}"
        raise UserError(
            f"the state is of the table {_describe_table(saved)}, but this is "
            f"{_describe_table(current)}. {advice}."
        )
    names = ["balance", "shuffle", "seed", "remainder", "columns"]
    if current["shuffle"]:  # The memory decides the windows, which only matter to a shuffle.
        names.append("memory_mb")
    for name in names:
        if saved.get(name) != current.get(name):
            raise UserError(
                f"the state has {name}={saved.get(name)!r}, but this loader has "
                f"{name}={current.get(name)!r}. "
                "Resume with the settings that the state was saved with."
            )


def _describe_table(state: Mapping[str, Any]) -> str:
    details = {"fingerprint": state["table"], "version": state["table_version"]}
    details |= {name: state.get(name) for name in ("filter", "part", "key")}
    shown = ", ".join(f"{name} {value}" for name, value in details.items() if value is not None)
    return f"{state['uri']} ({shown})"


def _parse_number(name: str, value: Any, least: int = 0) -> int:
    return whole_number(f"the state's {name}", value, least)


def _parse_shard(state: Mapping[str, Any]) -> EpochShard:
    if not isinstance(state["worker"], list | tuple) or len(state["worker"]) != 2:
        raise UserError(f"the state is damaged: its worker is {state['worker']!r}.")
    worker, workers = (_parse_number("worker", value) for value in state["worker"])
    rank = _parse_number("rank", state["rank"])
    world_size = _parse_number("world_size", state["world_size"], least=1)
    if worker >= max(workers, 1) or rank >= world_size:
        raise UserError(
            f"the state is damaged: it is of rank {rank} of {world_size}, "
            f"worker {worker} of {workers}."
        )
    batch_size = state["batch_size"]
    if batch_size is not None:
        batch_size = _parse_number("batch_size", batch_size, least=1)
    rows_per_step = _parse_number("step", state["step"], least=1) if "step" in state else 0
    drops_remainder = state["remainder"] == "drop"
    return EpochShard(rank, world_size, drops_remainder, batch_size, worker, workers, rows_per_step)


def _parse_remaining(pairs: Any, epoch_rows: int) -> Spans | None:
    """Parse the entry "left", whose pairs must be ascending spans within the epoch."""
    if pairs is None:
        return None
    damaged = UserError(f"the state is damaged: what it has left does not fit {epoch_rows} rows.")
    try:
        spans = tuple(range(start, stop) for start, stop in pairs)
    except (TypeError, ValueError):
        raise damaged from None
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), epoch_rows]
    if any(a > b for a, b in itertools.pairwise(edges)):
        raise damaged
    return spans

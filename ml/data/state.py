"""Where a loader is in its epoch, and that position as a state that can be saved and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ml.data.feed import Feed
from ml.data.settings import whole_number
from spark_ext.errors import UserError

STATE_VERSION = 1
_NEEDED = {"uri", "table", "table_version", "filter", "rank", "memory_mb", "epoch", "rows_done"}


@dataclass
class Position:
    epoch: int
    rows_done: int = 0  # of the share of one rank and worker
    worker: tuple[int, int] = (0, 0)  # its number and how many there are: none, in this process


class Cursor:
    """Hands out the position of each pass. A loaded state decides the next pass only."""

    def __init__(self, feed: Feed, batch_size: int | None) -> None:
        self._feed, self._batch_size = feed, batch_size
        self._running: Position | None = None
        self.loaded: Position | None = None

    def set_epoch(self, epoch: int) -> None:
        self._running = None
        if self.loaded and self.loaded.epoch != epoch:
            self.loaded = None

    def begin(self, fresh: Position) -> Position:
        if self.loaded and self.loaded.worker != fresh.worker:
            saved, now = (
                "worker {} with num_workers={}".format(*p.worker) for p in (self.loaded, fresh)
            )
            raise UserError(
                f"the state was saved by {saved}, but this is {now}. Keep num_workers the same, "
                "and with workers, save and load through torchdata's StatefulDataLoader."
            )
        self._running, self.loaded = self.loaded or fresh, None
        return self._running

    def save(self, fresh: Position) -> dict[str, Any]:
        at, plan, settings = (
            self.loaded or self._running or fresh,
            self._feed.plan,
            self._feed.settings,
        )
        return {
            "version": STATE_VERSION,
            "uri": plan.uri,
            "table": plan.fingerprint,
            "table_version": plan.version,
            "filter": None if settings.filter is None else str(settings.filter),
            "rank": settings.rank,
            "memory_mb": settings.memory_mb,
            **self._setup(),
            "epoch": at.epoch,
            "rows_done": at.rows_done,
            "worker": list(at.worker),
        }

    def load(self, state: Mapping[str, Any]) -> Position:
        if not isinstance(state, Mapping) or "version" not in state:
            raise UserError("this is not a loader's state. Pass what state_dict() returned.")
        if state["version"] != STATE_VERSION:
            raise UserError(
                f"the state has version {state['version']!r}, but this ndspark reads version "
                f"{STATE_VERSION}. Upgrade ndspark."
            )
        if missing := (_NEEDED | {"worker", *self._setup()}) - state.keys():
            raise UserError(f"the state is damaged: it lacks {', '.join(sorted(missing))}.")
        self._check(state)
        epoch, done = (whole_number(f"the state's {n}", state[n]) for n in ("epoch", "rows_done"))
        if done > len(self._feed.span()):
            raise UserError(f"the state is damaged: {done} of {len(self._feed.span())} rows done.")
        if not isinstance(state["worker"], list | tuple) or len(state["worker"]) != 2:
            raise UserError(f"the state is damaged: its worker is {state['worker']!r}.")
        self.loaded = Position(epoch, done, tuple(state["worker"]))
        return self.loaded

    def _setup(self) -> dict[str, Any]:
        settings = self._feed.settings
        return {
            "shuffle": settings.shuffle,
            "seed": settings.seed,
            "batch_size": self._batch_size,
            "world_size": settings.world_size,
            "remainder": settings.remainder,
            "columns": sorted(self._feed.names),
        }

    def _check(self, state: Mapping[str, Any]) -> None:
        now = self.save(Position(0))
        names = list(self._setup())
        if now["shuffle"]:
            names.append("memory_mb")
        if now["remainder"] == "uneven":  # otherwise all ranks are at the same position
            names.append("rank")
        if state["table"] != now["table"]:
            saved, current = (_table(facts) for facts in (state, now))
            advice = "Resume with the same table and filter"
            if state["table_version"] not in (None, now["table_version"]):
                advice += f", and version={state['table_version']}"
            raise UserError(f"the state is of the table {saved}, but this is {current}. {advice}.")
        for name in names:
            if state[name] != now[name]:
                raise UserError(
                    f"the state has {name}={state[name]!r}, but this loader has "
                    f"{name}={now[name]!r}. Resume with the settings that the state was saved with."
                )


def _table(state: Mapping[str, Any]) -> str:
    facts = {
        "fingerprint": state["table"],
        "version": state["table_version"],
        "filter": state["filter"],
    }
    return f"{state['uri']} ({', '.join(f'{k} {v}' for k, v in facts.items() if v is not None)})"

"""The saved position of a TokenLoader, and the checks that it belongs to this run."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from corpus_cli.core.errors import UsageError
from corpus_cli.core.manifest import check_version

VERSION = 2
ORDER_VERSIONS = (1, 2)


class EndSeen(Exception):
    """A streamed source has just learnt where its last pass ends, so the mixture must be worked out again."""


class Plan(Struct, frozen=True, omit_defaults=True):
    """The mixture as a user asked for it, in force from `step` on."""

    step: int
    phases: list[tuple[int, dict[str, float]]]  # From each step on, the weights in rows.
    epochs: dict[str, int]  # The sources that have a cap.
    stops: list[str]  # Those of them that end the run.
    order_version: int = 1


class ShuffleWindow(Struct, frozen=True):
    """A place in a streamed source: the `index`-th window of a group of files, and its rows among the source's."""

    epoch: int = 0
    group: int = 0
    index: int = 0
    first_row: int = 0
    rows: int | None = None  # Unknown until its blocks are tokenized.


class SourceState(Struct, frozen=True, omit_defaults=True):
    identity: dict[str, str | int]  # All that the source's rows depend on, under names that an error can show.
    rows: int | None = None  # In one pass of a prepared source.
    pins: dict[str, str] | None = None
    window: ShuffleWindow | None = None
    ends: dict[int, int] | None = None  # Of a streamed source: the rows in that many passes, where a cap was met.
    window_cut: str | None = None  # How a streamed source is cut into windows. States of version 1 mean "files".
    folder_rules: bool = False  # Whether its folders and tars are read by the rules of `corpus download`.


class State(Struct, frozen=True):
    version: int
    step: int
    settings: dict[str, str | int]
    sources: dict[str, SourceState]
    plans: list[Plan]


def dump(state: State) -> dict[str, Any]:
    """Fixed keys with plain values. torch's distributed checkpoint loads only the keys that it is shown beforehand,
    and fails on one that the checkpoint lacks. So anything new goes inside `sources` or `plans`."""
    fields = msgspec.to_builtins(state, str_keys=True)
    nested = {name: msgspec.json.encode(fields[name], order="sorted").decode() for name in ("sources", "plans")}
    return {"version": state.version, "step": state.step, **state.settings, **nested}


def parse(saved: Mapping[str, Any]) -> State:
    try:
        check_version("the loader state", saved["version"], VERSION)
        fields = {name: saved[name] for name in ("version", "step")}
        fields |= {name: msgspec.json.decode(saved[name]) for name in ("sources", "plans")}
        settings = {name: value for name, value in saved.items() if name not in fields}
        state = msgspec.convert(fields | {"settings": settings}, State, str_keys=True)
        check_version(
            "the loader state's order", max((plan.order_version for plan in state.plans), default=0), ORDER_VERSIONS[-1]
        )
        if state.step >= 0 and state.plans:
            return state
    except (KeyError, TypeError, msgspec.DecodeError):
        pass
    raise UsageError("this is not a TokenLoader state; pass what state_dict() returned")


def differences(saved: Mapping[str, object], now: Mapping[str, object], of: str = "") -> list[str]:
    return [
        f"the {name.replace('_', ' ')}{of} has changed ({name} was {saved.get(name)!r}, and is {now.get(name)!r})"
        for name in {**now, **saved}
        if saved.get(name) != now.get(name)
    ]

"""The saved position of a TokenLoader, and the checks that it belongs to this run."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from corpus_cli.core.errors import UsageError
from corpus_cli.core.manifest import check_version

VERSION = 3
ORDER_VERSIONS = (1, 2)


class EndSeen(Exception):
    """A streamed source has just learnt where its last pass ends, so the mixture must be worked out again."""


class Sizes(Struct, frozen=True):
    """The shape of every step of a run, past and future."""

    max_context_length: int
    changes: list[tuple[int, int, int]]  # From each step on: the global batch size and the context length.

    @property
    def is_plain(self) -> bool:
        """Whether one batch size and one context length say it all."""
        return len(self.changes) == 1 and self.changes[0][2] == self.max_context_length

    @property
    def is_sound(self) -> bool:
        steps, span = [step for step, *_ in self.changes], self.max_context_length
        fits = all(size > 0 and 0 < length <= span and span % length == 0 for _, size, length in self.changes)
        return fits and steps[:1] == [0] and steps == sorted(set(steps))


class Plan(Struct, frozen=True, omit_defaults=True):
    """The mixture as a user asked for it, in force from `step` on."""

    step: int
    phases: list[tuple[int, dict[str, float]]]  # From each step on, the weights in rows.
    epochs: dict[str, int]  # The sources that have a cap.
    stops: list[str]  # Those of them that end the run.
    order_version: int = 1
    sizes: Sizes | None = None  # Only in a stored state, whose first plan carries its sizes unless they are plain.


class Cursor(Struct, frozen=True, array_like=True):
    """A place between two documents of a streamed source's strand (streamed/strands.py)."""

    file: int = 0  # Among the strand's.
    record: int = 0  # The last one of that file before the cursor.
    text: int = 0  # Bytes of the strand's documents before it.
    offset: int = 0  # Of JSONL, decompressed: the start of a line shortly before the next document, and its number.
    line: int = 1
    records: int = 0  # Of that file before the cursor, and the bad ones among them.
    bad: int = 0


class Lane(Struct, frozen=True, array_like=True):
    """The `index`-th strand of a group of files, and where its next block begins."""

    group: int
    index: int
    cursor: Cursor


class Queue(Struct, frozen=True, array_like=True):
    """The strands that give blocks in turn, and the one that joins them next."""

    lanes: list[Lane]
    group: int
    index: int


class WindowStart(Struct, frozen=True):
    queue: Queue
    carried: int = 0  # The blocks that hold the tail of the window before.
    skipped: int = 0  # The ids of the first of them that are no part of that tail.


class ShuffleWindow(Struct, frozen=True):
    """A place in a streamed source: the `index`-th window of a group of files, and its rows among the source's."""

    epoch: int = 0
    group: int = 0
    index: int = 0
    first_row: int = 0
    rows: int | None = None  # Unknown until its blocks are tokenized.
    start: WindowStart | UnsetType = UNSET  # Of a window that is sized by text, but for a pass's first. Its group is 0.


class SourceState(Struct, frozen=True, omit_defaults=True):
    identity: dict[str, str | int]  # All that the source's rows depend on, under names that an error can show.
    rows: int | None = None  # In one pass of a prepared source.
    pins: dict[str, str] | None = None
    window: ShuffleWindow | None = None
    ends: dict[int, int] | None = None  # Of a streamed source: the rows in that many passes, where a cap was met.
    window_cut: str | None = None  # How a streamed source is cut into windows. States of version 1 mean "files".
    folder_rules: bool = False  # Whether its folders and tars are read by the rules of `corpus download`.
    template: str | None = None  # The hash of a streamed source's chat template, once it has met a conversation.


class State(Struct, frozen=True):
    step: int
    settings: dict[str, str | int]
    sources: dict[str, SourceState]
    plans: list[Plan]
    sizes: Sizes


def dump(state: State) -> dict[str, Any]:
    """Fixed keys with plain values. torch's distributed checkpoint loads only the keys that it is shown beforehand,
    and fails on one that the checkpoint lacks. So anything new goes inside `sources` or `plans`."""
    # A state has the oldest version that can express it, so that a run can go back to an earlier release.
    version = 2 if any(plan.order_version > 1 for plan in state.plans) else 1
    if not state.sizes.is_plain:
        version, state = VERSION, replace(state, plans=[replace(state.plans[0], sizes=state.sizes), *state.plans[1:]])
    _, batch_size, length = max(change for change in state.sizes.changes if change[0] <= state.step)
    sizes = {"context_length": length, "global_batch_size": batch_size}
    fields = msgspec.to_builtins(state, str_keys=True)
    nested = {name: msgspec.json.encode(fields[name], order="sorted").decode() for name in ("sources", "plans")}
    return {"version": version, "step": state.step, **sizes, **state.settings, **nested}


def parse(saved: Mapping[str, Any]) -> State:
    try:
        check_version("the loader state", saved["version"], VERSION)
        settings = {name: value for name, value in saved.items() if name != "version"}
        length, batch_size = settings.pop("context_length"), settings.pop("global_batch_size")
        fields = {name: msgspec.json.decode(settings.pop(name)) for name in ("sources", "plans")}
        fields |= {"step": settings.pop("step"), "settings": settings}
        fields["sizes"] = {"max_context_length": length, "changes": [(0, batch_size, length)]}
        state = msgspec.convert(fields, State, str_keys=True)
        check_version(
            "the loader state's order", max((plan.order_version for plan in state.plans), default=0), ORDER_VERSIONS[-1]
        )
        if state.step >= 0 and state.plans and (sizes := state.plans[0].sizes or state.sizes).is_sound:
            return replace(state, plans=[replace(plan, sizes=None) for plan in state.plans], sizes=sizes)
    except (KeyError, TypeError, msgspec.DecodeError):
        pass
    raise UsageError("this is not a TokenLoader state; pass what state_dict() returned")


def differences(saved: Mapping[str, object], now: Mapping[str, object], of: str = "") -> list[str]:
    return [
        f"the {name.replace('_', ' ')}{of} has changed ({name} was {saved.get(name)!r}, and is {now.get(name)!r})"
        for name in {**now, **saved}
        if saved.get(name) != now.get(name)
    ]


def settings_of(seed: int, packing: str, split: str, tokenizer: str) -> dict[str, str | int]:
    """What no remix can change."""
    return {"seed": seed, "packing": packing, "split": split, "tokenizer": tokenizer[:32]}


def check_settings(state: State, settings: Mapping[str, str | int]) -> None:
    if faults := differences(state.settings, settings):
        raise UsageError(f"the state is from another run: {'; '.join(faults)}")

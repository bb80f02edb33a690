"""What may differ between a saved state and the loader that takes it over, and how a user is told."""

import warnings
from collections.abc import Mapping

from msgspec.structs import replace

from corpus_cli.core.errors import UsageError, some
from corpus_cli.core.settings import require
from loader.opening import Opened
from loader.order.mixture import Mixture
from loader.order.schedule import Schedule
from loader.state import Plan, SourceState, State, differences
from loader.stored.prepared import PreparedSource

_EXCLUDE = "To take documents out of a run, keep the data as it was and name them in exclude=, which repeats nothing"
_UNDO = "If `corpus remove` has taken them out already, run `corpus remove --undo` and `corpus tokenize` first. "


def _has_other_tokens(saved: SourceState | None, identity: Mapping[str, str | int]) -> bool:
    """Whether a workspace gives other documents than it did."""
    return bool(saved and saved.rows and saved.identity["data"] != identity["data"])


def check_sources(state: State, identities: Mapping[str, Mapping[str, str | int]]) -> None:
    """A source's position is a count of rows, which means the same only for the same data under the same name."""
    faults = [
        fault
        for name in sorted(identities.keys() & state.sources.keys())
        for fault in differences(state.sources[name].identity, identities[name], f" of source {name!r}")
    ]
    if faults:
        has_other_tokens = any(_has_other_tokens(state.sources.get(name), now) for name, now in identities.items())
        raise UsageError(
            f"the state is from another run: {'; '.join(faults)}. {_EXCLUDE}. {_UNDO * has_other_tokens}"
            "Give other data another name: it then starts from its first row"
        )
    dropped = {name: saved.identity for name, saved in state.sources.items() if name not in identities}
    for name in sorted(identities.keys() - state.sources.keys()):
        if old := next((old for old, identity in dropped.items() if identity == identities[name]), None):
            raise UsageError(f"the state knows {name!r} as {old!r}; keep that name, or its rows would come again")


def check_span(saved: Schedule, now: Schedule) -> None:
    if saved.span == now.span:
        return
    is_cut = any(interval.context_length < sizes.span for sizes in (saved, now) for interval in sizes.intervals)
    name = "max_context_length" if is_cut else "context_length"
    [fault] = differences({name: saved.span}, {name: now.span})
    raise UsageError(
        f"the state is from another run: {fault}. Its rows are cut from shuffled spans of {saved.span} tokens: give "
        f"max_context_length={saved.span}, and a remix accepts any context_length that divides it"
    )


def changed_sizes(saved: Schedule, now: Schedule, step: int) -> list[str]:
    """The first difference from `step` on. Earlier steps keep the state's sizes, whatever the loader was given."""
    for start, *_ in sorted(saved.changes_from(step) + now.changes_from(step)):
        was, wanted = (dict(zip(("global_batch_size", "context_length"), s.at(start)[1:])) for s in (saved, now))
        if faults := differences(was, wanted, f" at step {start:,}"):
            return faults
    return []


def changed_plan(last: Plan, wanted: Plan) -> list[str]:
    was, now = sorted(last.phases[0][1]), sorted(wanted.phases[0][1])
    if was != now:
        return [f"the sources have changed from {some(was)} to {some(now)}"]
    if wanted.order_version != last.order_version:
        return [f"order_version has changed from {last.order_version} to {wanted.order_version}"]
    return ["the weights, phases or caps have changed"] if replace(last, step=0) != wanted else []


def _files(sources: Opened, name: str) -> set[str | int]:
    """Hashes that two sources have in common if they read the same data."""
    source = sources[name]
    shards = source.data.array.shards if isinstance(source, PreparedSource) else []
    return {source.state.identity["data"], *(shard.file.sha256 for shard in shards)}


def check_remix(state: State, sources: Opened, plan: Plan, saved: Schedule, mixture: Mixture) -> None:
    """Refuse a new plan that would skip tokens, and warn of one that may repeat some."""
    spans, rest = divmod(saved.tokens_before(state.step), saved.span)
    finished, taken = mixture.taken(spans), mixture.taken(spans + bool(rest))
    for name in taken.keys() - sources.keys():
        problem = f"step {state.step:,} begins in the middle of a span of {name!r}, which this loader lacks"
        require(
            taken[name] == finished[name], f"{problem}; add it with weight=0, and only the rest of that span is read"
        )
    # A new name starts at its first row. That repeats data if it replaces a source, or shares files with one.
    weights = next(weights for step, weights in reversed(plan.phases) if step <= state.step)
    begun = [name for name in state.plans[-1].phases[0][1] if taken.get(name)]
    for name in sorted(sources.keys() - state.sources.keys()):
        files = _files(sources, name)
        if others := [old for old in begun if not weights.get(old) or files & _files(sources, old)]:
            warnings.warn(
                f"source {name!r} is new to this run, so it starts from its first row at step {state.step:,}. Whatever "
                f"it shares with {some(list(map(repr, others)))} restarts, and is served again. {_EXCLUDE}",
                stacklevel=4,
            )

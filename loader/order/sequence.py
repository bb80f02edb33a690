"""The one global sequence of spans: a pure function of the sources, the seed, the plans and the schedule."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from corpus_cli.core.errors import UsageError, some, suggestion
from corpus_cli.core.settings import require, require_choice
from loader import state as states
from loader.arguments import by_steps, weight_of, whole_number
from loader.opening import Opened
from loader.order import resuming
from loader.order.mixture import Mixture
from loader.order.schedule import Schedule
from loader.source import Source
from loader.state import Plan, ShuffleWindow, SourceState, State
from loader.stored.prepared import PreparedSource
from loader.stored.rows import Rows, padding

Phases = Mapping[int, Mapping[str, float]] | Mapping[str, Mapping[str, float]]


def make_plan(sources: Mapping[str, Source], opened: Opened, phases: Phases, unit: str, context_length: int) -> Plan:
    """Turn weights in tokens or documents into weights in rows."""
    require_choice("weights_in", unit, ("tokens", "documents"))
    rows_per_unit = dict.fromkeys(sources, 1.0)
    for name, source in opened.items():
        if isinstance(source, PreparedSource):
            units = source.tokens / context_length if unit == "tokens" else source.documents
            rows_per_unit[name] = source.rows / units if len(sources) > 1 else 1.0
        else:
            require(unit == "tokens", f"{name!r} is streamed, so its documents are uncounted; weigh by tokens")
    weights, changes = {name: float(source.weight) for name, source in sources.items()}, []
    is_nested = isinstance(phases, Mapping) and all(isinstance(changed, Mapping) for changed in phases.values())
    require(is_nested, "phases must map steps to weights, as in {1000: {'web': 0.5}}")
    for step, changed in sorted({0: {}, **by_steps("phases", phases)}.items()):
        for name, weight in changed.items():
            if name not in sources:
                raise UsageError(f"the phase at step {step} names no source {name!r}; {suggestion(name, sources)}")
            weights[name] = weight_of(f"the weight of {name!r} at step {step}", weight)
        require(any(weights.values()), f"every weight is 0 from step {step}; raise one")
        changes.append((step, {name: weight * rows_per_unit[name] for name, weight in weights.items()}))
    epochs = {name: source.epochs for name, source in sources.items() if source.epochs}
    return Plan(0, changes, epochs, sorted(name for name in epochs if sources[name].on_exhausted != "redistribute"))


def _mixture(plans: list[Plan], schedule: Schedule, known: Mapping[str, SourceState]) -> Mixture:
    def rows_in(name: str, epochs: int) -> int | None:
        return (known[name].rows or 0) * epochs or (known[name].ends or {}).get(epochs)

    return Mixture(plans, schedule.spans_before, rows_in)


class Order:
    """The rows that it locates and reads are whole spans, which its schedule cuts into the rows of steps."""

    def __init__(self, sources: Opened, plan: Plan, schedule: Schedule, version: int | None = None) -> None:
        """With no `version`, a new run takes the newest order, and a resumed one keeps its own."""
        newest = states.ORDER_VERSIONS[-1]
        self._version = None if version is None else whole_number("order_version", version, 1, newest)
        plan = replace(plan, order_version=self._version or newest)
        self.sources, self.schedule, self.plans = sources, schedule, [plan]
        self.streamed = {name: s for name, s in sources.items() if not isinstance(s, PreparedSource)}
        fetchers = {name: s.data.array.fetcher for name, s in sources.items() if isinstance(s, PreparedSource)}
        self._remote = [name for name, fetcher in fetchers.items() if fetcher]
        self.fetcher = fetchers[self._remote[0]] if self._remote else None  # Remote sources share one.
        self._plan, self._schedule = plan, schedule  # As they were asked for, without a state's history.
        self._retired: dict[str, SourceState] = {}  # Sources of earlier plans, which may come back.
        for source in self.streamed.values():
            source.resume(None, None, plan.order_version)
        self.rebuild_mixture()

    def rebuild_mixture(self) -> None:
        known = self._retired | {name: source.state for name, source in self.sources.items()}
        self.mixture = _mixture(self.plans, self.schedule, known)

    @property
    def steps(self) -> int | None:
        """The whole steps that there are, as far as is known."""
        return None if self.mixture.end is None else self.schedule.steps_in(self.mixture.end)

    def check_step(self, step: int) -> None:
        most = self.schedule.max_steps
        require(step <= most, f"step {step:,} is too far: a run has at most {most:,} steps of this size")

    def checked_step(self, step: int, needs: int = 0) -> int:
        """A user's step, which must have `needs` steps of data from it on."""
        step, end = whole_number("step", step, 0), self.steps
        require(end is None or step + needs <= end, f"there is no step {step:,}: the data ends after {end} steps")
        self.check_step(step + needs)
        return step

    def end(self, steps: int | None, call: str) -> int:
        """The step to stop before: `steps`, or the end of the data if that is sooner. `call` shows how to give it."""
        ends = [whole_number("steps", end, 0) for end in (steps, self.steps) if end is not None]
        require(ends, f"this TokenLoader has no end; call {call}")
        self.check_step(min(ends))
        return min(ends)

    def given(self, spans: int) -> dict[str, int]:
        """How many of the first spans each source gives."""
        return self.mixture.taken(spans)

    def taken(self, step: int) -> dict[str, int]:
        """The spans of each source that earlier steps have begun."""
        return self.given(self.schedule.spans_before(step))

    def spans_of(self, name: str, numbers: np.ndarray) -> np.ndarray:
        """The inverse of `locate`."""
        return self.mixture.rows_of(name, numbers)

    def locate(self, rows: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """For each source that has some of these ascending rows: their places among them, and their numbers in it."""
        sources, numbers = self.mixture.locate(rows)
        by_source = sources.astype(np.min_scalar_type(len(self.mixture.names))).argsort(kind="stable")  # A radix sort.
        places = zip(self.mixture.names, np.split(by_source, np.bincount(sources).cumsum()))
        return [(name, chosen, numbers[chosen]) for name, chosen in places if len(chosen)]

    def read(self, rows: np.ndarray, with_stretches: bool) -> Rows:
        located = self.locate(rows)
        if gone := [name for name, *_ in located if name not in self.sources]:
            raise UsageError(f"that step reads {some(gone)}, which this loader lacks; add it with weight=0")
        reads = {name: partial(self.sources[name].read, numbers, with_stretches) for name, _, numbers in located}
        remote = [name for name in self._remote if name in reads]
        fetched = dict(zip(remote, self.fetcher.together([reads[name] for name in remote]))) if self.fetcher else {}
        return Rows.merge([(places, fetched.get(name) or reads[name]()) for name, places, _ in located])

    def follow(self, step: int) -> None:
        """Move the streamed sources to the start of a step, whichever of the rows before it this rank has read."""
        if self.streamed:
            taken = self.taken(step)
            for name, source in self.streamed.items():
                source.reach(taken[name])

    def stays_in_windows(self, states: Mapping[str, SourceState], step: int) -> bool:
        """Whether the streamed sources reach the start of a step inside the windows where these states have them."""
        taken = self.taken(step) if self.streamed else {}
        windows = {name: states[name].window or ShuffleWindow() for name in self.streamed}
        return all(taken[name] <= window.first_row + (window.rows or 0) for name, window in windows.items())

    def source_states(self, step: int) -> dict[str, SourceState]:
        taken = self.taken(step) if self.streamed else {}
        streamed = {name: source.state_after(taken[name]) for name, source in self.streamed.items()}
        return self._retired | {name: source.state for name, source in self.sources.items()} | streamed

    def resume(self, state: State, remix: bool) -> None:
        """Take over a state's history. Nothing changes if it is refused."""
        saved, step = Schedule(state.sizes), state.step
        resuming.check_span(saved, self._schedule)
        require(step <= saved.max_steps, f"the state's step {step:,} is too far: no run has that many rows")
        listings = {
            name: s.listing_for(state.sources[name]) for name, s in self.streamed.items() if name in state.sources
        }
        identities = {name: source.state.identity for name, source in self.sources.items()}
        identities |= {name: self.streamed[name].identity_of(listing) for name, listing in listings.items()}
        resuming.check_sources(state, identities)
        wanted = replace(self._plan, order_version=self._version or state.plans[-1].order_version)
        new_plan = resuming.changed_plan(state.plans[-1], wanted)
        if (changes := new_plan + resuming.changed_sizes(saved, self._schedule, step)) and not remix:
            raise UsageError(
                f"{' and '.join(changes)} since the state was saved; "
                "if that is meant, call load_state_dict(state, remix=True)"
            )
        for name, source in self.streamed.items():
            source.check_state(state.sources.get(name))
        if new_plan:
            resuming.check_remix(state, self.sources, wanted, saved, _mixture(state.plans, saved, state.sources))
        for name, source in self.streamed.items():
            source.resume(state.sources.get(name), listings.get(name), wanted.order_version)
        self.plans, self.schedule = state.plans, saved.followed_by(self._schedule, step)
        if new_plan:
            self.plans = [plan for plan in state.plans if plan.step < step] + [replace(wanted, step=step)]
        self._retired = {name: place for name, place in state.sources.items() if name not in self.sources}
        self.rebuild_mixture()


class ValidationOrder(Order):
    """Each source's rows once, one source after another. Rows of padding fill the last step."""

    def __init__(self, sources: Opened, plan: Plan, schedule: Schedule, version: int | None, drop_last: bool) -> None:
        super().__init__(sources, plan, schedule, version)
        prepared = {name: source for name, source in sources.items() if isinstance(source, PreparedSource)}
        self._names = sorted(prepared)
        self._starts = np.cumsum([0, *(prepared[name].rows for name in self._names)])
        self._padding, self._drop_last = padding(prepared[self._names[0]].data.array, schedule.span + 1), drop_last

    @property
    def steps(self) -> int:
        spans = int(self._starts[-1])
        whole = self.schedule.steps_in(spans)
        return whole + (not self._drop_last and self.schedule.tokens_before(whole) < spans * self.schedule.span)

    def given(self, spans: int) -> dict[str, int]:
        return dict(zip(self._names, np.diff(self._starts.clip(max=spans)).tolist()))

    def spans_of(self, name: str, numbers: np.ndarray) -> np.ndarray:
        return self._starts[self._names.index(name)] + numbers

    def locate(self, rows: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
        borders = rows.searchsorted(self._starts)
        return [
            (name, np.arange(start, stop), rows[start:stop] - first)
            for name, first, start, stop in zip(self._names, self._starts, borders, borders[1:])
            if start < stop
        ]

    def read(self, rows: np.ndarray, with_stretches: bool) -> Rows:
        real = int(rows.searchsorted(self._starts[-1]))
        groups = [(np.arange(real), super().read(rows[:real], with_stretches))] if real else []
        if count := len(rows) - real:
            empty = Rows.of(self._padding * count, np.zeros(count, np.int64))
            groups.append((np.arange(real, len(rows)), empty))
        return Rows.merge(groups)

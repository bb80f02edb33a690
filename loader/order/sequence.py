"""The one global sequence of rows: a pure function of the sources, the seed and the plans."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from corpus_cli.core.errors import UsageError, some, suggestion
from corpus_cli.core.settings import require, require_choice
from loader import state as states
from loader.opening import Opened
from loader.order.mixture import MAX_ROWS, Mixture
from loader.source import Source, weight_of, whole_number
from loader.state import Plan, ShuffleWindow, SourceState, State
from loader.stored.prepared import PreparedSource
from loader.stored.rows import Rows, padding
from loader.stored.token_array import Span

Phases = Mapping[int, Mapping[str, float]]


def make_plan(sources: Mapping[str, Source], opened: Opened, phases: Phases, unit: str, context_length: int) -> Plan:
    """Turn weights in tokens or documents into weights in rows."""
    require_choice("weights_in", unit, ("tokens", "documents"))
    rows_per_unit = dict.fromkeys(sources, 1.0)
    for name, source in opened.items():
        if isinstance(source, PreparedSource):
            units = source.tokens / context_length if unit == "tokens" else source.data.array.documents
            rows_per_unit[name] = source.rows / units if len(sources) > 1 else 1.0
        else:
            require(unit == "tokens", f"{name!r} is streamed, so its documents are uncounted; weigh by tokens")
    weights, changes = {name: float(source.weight) for name, source in sources.items()}, []
    is_nested = isinstance(phases, Mapping) and all(isinstance(changed, Mapping) for changed in phases.values())
    require(is_nested, "phases must map steps to weights, as in {1000: {'web': 0.5}}")
    for step, changed in sorted(
        {0: {}, **{whole_number("a phase's step", s, 0): w for s, w in phases.items()}}.items()
    ):
        for name, weight in changed.items():
            if name not in sources:
                raise UsageError(f"the phase at step {step} names no source {name!r}; {suggestion(name, sources)}")
            weights[name] = weight_of(f"the weight of {name!r} at step {step}", weight)
        require(any(weights.values()), f"every weight is 0 from step {step}; raise one")
        changes.append((step, {name: weight * rows_per_unit[name] for name, weight in weights.items()}))
    epochs = {name: source.epochs for name, source in sources.items() if source.epochs}
    return Plan(0, changes, epochs, sorted(name for name in epochs if sources[name].on_exhausted != "redistribute"))


class Order:
    def __init__(self, sources: Opened, plan: Plan, batch_size: int, version: int | None = None) -> None:
        """With no `version`, a new run takes the newest order, and a resumed one keeps its own."""
        plan, self._version = replace(plan, order_version=version or states.ORDER_VERSIONS[-1]), version
        self.sources, self.batch_size, self.plans = sources, batch_size, [plan]
        self.streamed = {name: s for name, s in sources.items() if not isinstance(s, PreparedSource)}
        self._plan = plan
        self._retired: dict[str, SourceState] = {}  # Sources of earlier plans, which may come back.
        self.rebuild_mixture()

    def rebuild_mixture(self) -> None:
        known = self._retired | {name: source.state for name, source in self.sources.items()}

        def rows_in(name: str, epochs: int) -> int | None:
            return (known[name].rows or 0) * epochs or (known[name].ends or {}).get(epochs)

        self.mixture = Mixture(self.plans, self.batch_size, rows_in)

    @property
    def steps(self) -> int | None:
        """The whole steps that there are, as far as is known."""
        return None if self.mixture.end is None else self.mixture.end // self.batch_size

    @property
    def max_steps(self) -> int:
        return MAX_ROWS // self.batch_size

    def check_step(self, step: int) -> None:
        require(
            step <= self.max_steps, f"step {step:,} is too far: a run has at most {self.max_steps:,} steps of this size"
        )

    def locate(self, rows: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """For each source that has some of these ascending rows: their places among them, and their numbers in it."""
        sources, numbers = self.mixture.locate(rows)
        by_source = sources.astype(np.min_scalar_type(len(self.mixture.names))).argsort(kind="stable")  # A radix sort.
        places = zip(self.mixture.names, np.split(by_source, np.bincount(sources).cumsum()))
        return [(name, chosen, numbers[chosen]) for name, chosen in places if len(chosen)]

    def read(self, rows: np.ndarray, with_spans: bool) -> Rows:
        located = self.locate(rows)
        if gone := [name for name, *_ in located if name not in self.sources]:
            raise UsageError(f"that step reads {some(gone)}, which this loader lacks; add it with weight=0")
        return Rows.merge([(places, self.sources[name].read(numbers, with_spans)) for name, places, numbers in located])

    def follow(self, step: int) -> None:
        """Move the streamed sources to the start of a step, whichever of the rows before it this rank has read."""
        if self.streamed:
            taken = self.mixture.taken(step * self.batch_size)
            for name, source in self.streamed.items():
                source.reach(taken[name])

    def stays_in_windows(self, states: Mapping[str, SourceState], step: int) -> bool:
        """Whether the streamed sources reach the start of a step inside the windows where these states have them."""
        taken = self.mixture.taken(step * self.batch_size) if self.streamed else {}
        windows = {name: states[name].window or ShuffleWindow() for name in self.streamed}
        return all(taken[name] <= window.first_row + (window.rows or 0) for name, window in windows.items())

    def source_states(self, step: int) -> dict[str, SourceState]:
        taken = self.mixture.taken(step * self.batch_size) if self.streamed else {}
        streamed = {name: source.state_after(taken[name]) for name, source in self.streamed.items()}
        return self._retired | {name: source.state for name, source in self.sources.items()} | streamed

    def resume(self, state: State, remix: bool) -> None:
        """Take over a state's history. Nothing changes if it is refused."""
        self.check_step(state.step)
        resumed, faults = {}, []
        for name in self.sources.keys() & state.sources.keys():
            saved, source = state.sources[name], self.sources[name]
            identity = source.state.identity
            if name in self.streamed:
                resumed[name] = self.streamed[name].listing_for(saved)
                identity = self.streamed[name].identity_of(resumed[name])
            faults += states.differences(saved.identity, identity, f" of source {name!r}")
        if faults:
            raise UsageError(f"the state is from another run: {'; '.join(faults)}. Give other data another name")
        dropped = {saved.identity["data"]: name for name, saved in state.sources.items() if name not in self.sources}
        for name in sorted(self.sources.keys() - state.sources.keys()):
            if old := dropped.get(self.sources[name].state.identity["data"]):
                raise UsageError(f"the state knows {name!r} as {old!r}; keep that name, or its rows would come again")
        last = state.plans[-1]
        wanted = replace(self._plan, order_version=self._version or last.order_version)
        is_new = replace(last, step=0) != wanted
        if is_new and not remix:
            was, now = set(last.phases[0][1]), set(self.sources)
            what = "the weights, phases or caps have changed"
            if wanted.order_version != last.order_version:
                what = f"order_version has changed from {last.order_version} to {wanted.order_version}"
            if was != now:
                what = f"the sources have changed from {some(sorted(was))} to {some(sorted(now))}"
            raise UsageError(
                f"{what} since the state was saved; if that is meant, call load_state_dict(state, remix=True)"
            )
        for name, source in self.streamed.items():
            source.check_state(state.sources.get(name))
        for name, source in self.streamed.items():
            source.resume(state.sources.get(name), resumed.get(name))
        self.plans = state.plans
        if is_new:
            self.plans = [plan for plan in state.plans if plan.step < state.step] + [replace(wanted, step=state.step)]
        self._retired = {name: saved for name, saved in state.sources.items() if name not in self.sources}
        self.rebuild_mixture()


class ValidationOrder(Order):
    """Each source's rows once, one source after another. Rows of padding fill the last step."""

    def __init__(self, sources: Opened, plan: Plan, batch_size: int, version: int | None, width: int, drop_last: bool):
        super().__init__(sources, plan, batch_size, version)
        prepared = {name: source for name, source in sources.items() if isinstance(source, PreparedSource)}
        self._names = sorted(prepared)
        self._starts = np.cumsum([0, *(prepared[name].rows for name in self._names)])
        self._padding, self._drop_last = padding(prepared[self._names[0]].data.array, width), drop_last

    @property
    def steps(self) -> int:
        return (int(self._starts[-1]) + (0 if self._drop_last else self.batch_size - 1)) // self.batch_size

    def locate(self, rows: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
        borders = rows.searchsorted(self._starts)
        return [
            (name, np.arange(start, stop), rows[start:stop] - first)
            for name, first, start, stop in zip(self._names, self._starts, borders, borders[1:])
            if start < stop
        ]

    def read(self, rows: np.ndarray, with_spans: bool) -> Rows:
        real = int(rows.searchsorted(self._starts[-1]))
        groups = [(np.arange(real), super().read(rows[:real], with_spans))] if real else []
        if count := len(rows) - real:
            spans: list[list[Span]] | None = [[] for _ in range(count)] if with_spans else None
            empty = Rows.of(self._padding * count, np.zeros(count, np.int64), spans)
            groups.append((np.arange(real, len(rows)), empty))
        return Rows.merge(groups)

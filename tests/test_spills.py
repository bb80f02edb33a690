"""Dedup's scratch files: damage is an error and never another verdict, and a task may run twice."""

import numpy as np
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.tasks import SERIAL, silent
from corpus_cli.executors import Threads
from corpus_cli.stages.dedup.spills import BLOCK, read_spill, write_spill
from tests.support import jsonl
from tests.twins import families, fetched, judge, tombstones

pytestmark = pytest.mark.kernels
TEXTS = families(0, 120)


def spilled(path, *parts):
    with write_spill(path) as spill:
        for part in parts:
            spill.write(part)
    return path


@pytest.mark.parametrize("size", [0, 1, BLOCK // 8, 3 * BLOCK // 8 + 5])
def test_any_range_of_a_spill_reads_as_it_was_written(tmp_path, size):
    rng = np.random.default_rng(size)
    values = rng.integers(2**63, size=size)
    path = spilled(tmp_path / "spill", *np.split(values, np.sort(rng.integers(size + 1, size=5))))
    assert read_spill(path, np.int64).tolist() == values.tolist()
    for start, stop in [(size, size), *np.sort(rng.integers(size + 1, size=(50, 2))).tolist()]:
        assert np.array_equal(read_spill(path, np.int64, start, stop - start), values[start:stop])
    with pytest.raises(CorpusError, match="damaged"):
        read_spill(path, np.int64, size, 1)


def test_no_flipped_cut_zeroed_or_swapped_spill_is_read(tmp_path):
    sound = spilled(path := tmp_path / "spill", np.arange(5)).read_bytes()
    faults = [sound[:size] for size in range(len(sound))] + [bytes(8), bytes(len(sound)), sound + sound]
    faults += [(int.from_bytes(sound) ^ 1 << bit).to_bytes(len(sound)) for bit in range(8 * len(sound))]
    for data in [*faults, spilled(tmp_path / "other", np.arange(1, 6)).read_bytes()]:
        path.write_bytes(data)
        with pytest.raises(CorpusError, match="spill is damaged"):
            read_spill(path, np.int64)


def test_a_second_try_that_fails_leaves_the_first_ones_spill(tmp_path):
    path = spilled(tmp_path / "spill", np.arange(5))
    with pytest.raises(KeyboardInterrupt), write_spill(path) as spill:
        spill.write(np.zeros(BLOCK))
        assert read_spill(path, np.int64).tolist() == [0, 1, 2, 3, 4]
        raise KeyboardInterrupt
    assert read_spill(path, np.int64).tolist() == [0, 1, 2, 3, 4] and list(tmp_path.iterdir()) == [path]


class Meddler:
    """An executor that calls `meddle` before and after each round of tasks."""

    workers = 1

    def __init__(self, meddle):
        self.meddle = meddle

    def map(self, task, items, tick=silent):
        self.meddle()
        results = SERIAL.map(task, items, tick)
        self.meddle()
        return results


@pytest.fixture
def case(tmp_path):
    """A workspace, and settings with which dedup writes every kind of spill."""
    (tmp_path / "test.jsonl").write_bytes(jsonl(TEXTS[:3]))
    settings = {"exact": True, "decontaminate": (str(tmp_path / "test.jsonl"),)}
    return fetched(tmp_path, [TEXTS[:70], TEXTS[70:]]), settings


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    "name",
    ["known", "items", "starts", "keys-0", "links-0", "shares", "sets-0", "sizes-0", "sets", "spans", "verdicts*"],
)
def test_a_damaged_spill_stops_dedup_with_its_name(case, name, cut):
    (workspace, settings), harmed = case, []

    def harm(_=None):
        for path in [] if harmed else workspace.scratch.glob(name):
            data = np.fromfile(path, np.uint8)
            data[:: 8 if name == "sets" else len(data)] ^= 1  # The judge reads only the sets that it needs.
            data[: len(data) // 2 if cut else None].tofile(path)
            harmed.append(path)

    with pytest.raises(CorpusError, match="is damaged") as error:
        judge(workspace, Meddler(harm), harm if name == "verdicts*" else silent, **settings)
    assert str(harmed[0]) in str(error.value) and not (workspace.manifests / "dedup.json").exists()


class Twice(Threads):
    """Runs two tries of each task at once, as a cluster may when it takes a slow node for a lost one."""

    def map(self, task, items, tick=silent):
        return super().map(task, [item for item in items for _ in range(2)], tick)[::2]


@pytest.mark.parametrize("executor", [Threads(4), Twice(4)], ids=["once", "twice"])
def test_threads_give_the_verdicts_of_one_process(tmp_path, case, executor):
    workspace, settings = case
    alone = fetched(tmp_path, [TEXTS[:70], TEXTS[70:]], "alone")
    assert judge(workspace, executor, **settings).manifest.sha256 == judge(alone, **settings).manifest.sha256
    assert tombstones(workspace) == tombstones(alone) != {}

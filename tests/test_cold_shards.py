"""Shards that are not in the page cache are read by the page, ahead of need, and give the same batches."""

import gc
import os
import resource

import pytest

from loader import SlidingWindowDataset, TokenLoader, make_dataloader
from loader.stored import hints, maps
from tests.support import prepare

pytestmark = pytest.mark.skipif(not hints.CAN_HINT, reason="this system takes no hints")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    texts = [[f"{shard} {number} " * 4000 for number in range(150)] for shard in range(2)]
    return prepare(tmp_path_factory.mktemp("cold"), texts)


def usage():
    use = resource.getrusage(resource.RUSAGE_THREAD)
    return use.ru_inblock * 512, use.ru_majflt


@pytest.mark.parametrize("kind", ["plain", "past the budget of maps", "verify", "windows"])
def test_cold_rows_cost_about_their_own_bytes_and_warm_ones_get_no_hints(root, monkeypatch, kind):
    def serve():
        if kind == "windows":
            batches = make_dataloader(SlidingWindowDataset(root, 2048), 100, sampler=range(0, 3000, 15))
            return [inputs.tolist() for inputs, _ in batches]
        return [batch["input_ids"].tolist() for batch in TokenLoader(root, 2048, 100, steps=2, verify=kind == "verify")]

    hinted, will_need = [], hints.will_need
    monkeypatch.setattr(hints, "will_need", lambda *arguments: hinted.append(will_need(*arguments)))
    monkeypatch.setattr(maps, "MAX_MAPS", 0 if "budget" in kind else maps.MAX_MAPS)
    serve()
    hinted.clear()
    warm = serve()
    assert not hinted
    gc.collect()
    for path in root.glob("tokens/*.h5"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = usage()
    assert serve() == warm
    read, faults = (now - then for now, then in zip(usage(), before))
    if not read:
        pytest.skip("the temporary folder lies in memory")
    assert hinted and read < 3 * 200 * 4096 and faults < 20

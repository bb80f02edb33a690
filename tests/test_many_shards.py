"""Maps: their budget, their lifetime, and what is read without one."""

import gc
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from loader import CorpusError, TokenLoader
from loader.stored import maps
from loader.stored.tables import ConcatRows
from loader.stored.view import View
from loader.stored.workspaces import Workspaces
from tests.support import prepare, prose, stored_documents
from tests.test_token_loader import T

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return {name: prepare(folder / name, [prose(ord(name) + s, 2, (3, 20)) for s in range(8)]) for name in "abc"}


def mapped(folder):
    gc.collect()
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("budget", [0, 10])
def test_all_loaders_share_one_budget_of_maps_and_serve_the_same_past_it(sources, monkeypatch, packing, budget):
    def serve(loader):
        return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in loader]

    options = {"steps": 20, "packing": packing, "position_ids": True}
    expected, folder = serve(TokenLoader(sources, T, 16, **options)), sources["a"].parents[1]
    assert mapped(folder) == 0
    monkeypatch.setattr(maps, "MAX_MAPS", len(maps._live) + budget)
    descriptors = len(os.listdir("/proc/self/fd"))
    loaders = [TokenLoader(sources, T, 16, **options) for _ in range(2)]
    assert list(map(serve, loaders)) == [expected] * 2
    assert mapped(folder) == budget and len(os.listdir("/proc/self/fd")) <= descriptors


def test_located_rows_keep_their_maps_alive_and_no_longer(sources):
    ids = [token for document in stored_documents(sources["a"]) for token in document]
    table = ConcatRows(View(Workspaces().open(sources["a"]).array), T, T)
    count, rows = table.count, table.read(np.arange(table.count), with_stretches=False)
    del table
    assert mapped(sources["a"]) == 8
    [(_, data)] = rows.gather(count)
    assert np.frombuffer(data, "<u2").reshape(count, -1).tolist() == [ids[i * T : i * T + T + 1] for i in range(count)]
    del rows
    assert mapped(sources["a"]) == 0


@pytest.mark.parametrize(("damage", "message"), [(os.unlink, "is missing"), (lambda p: os.truncate(p, 9), "cut short")])
def test_a_shard_that_is_damaged_past_the_budget_is_named(tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(maps, "MAX_MAPS", 0)
    loader = TokenLoader(prepare(tmp_path, [prose(0, 3)]), T, 2)
    damage(shard := next(tmp_path.glob("data/tokens/*.h5")))
    with pytest.raises(CorpusError, match=f"{shard.name} .*{message}; run `corpus tokenize`"):
        list(islice(loader, 1))


def test_a_debugger_can_show_all_that_a_loader_holds(sources):
    """It reads every buffer to its end, as a debugger's view of one does."""
    script = """
import gc, sys
from loader import TokenLoader
next(batches := iter(TokenLoader(sys.argv[1], 32, 4, packing="best_fit")))
own = [vars(module) for name, module in sys.modules.items() if name.startswith("loader")]
own += [getattr(o, "__dict__", {}) for o in gc.get_objects() if str(type(o).__module__).startswith("loader")]
for value in [value for names in own for value in names.values()]:
    repr(value)
views = [o for o in gc.get_objects() if type(o) is memoryview and "released" not in repr(o)]
print(sum(len(view.tobytes()) > 4096 for view in views) >= 4)
"""
    done = subprocess.run([sys.executable, "-c", script, sources["a"]], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr

"""The loader's imports run one way."""

import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from inspect import getdoc, signature

import pytest

import loader
from tests.support import prepare, prose
from tests.test_layers import ROOT, imports

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("loader/**/*.py")
    if path.stem != "__init__"
}
OPTIONAL = ("loader.streamed", "loader.remote", "loader.stored.checked", "corpus_cli.core.checksums")


@pytest.mark.parametrize("depth", [2, 3], ids=["folders", "files"])
def test_imports_make_no_circle(depth):
    needs = defaultdict(set)
    for module, path in FILES.items():
        for target in FILES.keys() & {part for name in imports(path) for part in (name, name.rpartition(".")[0])}:
            importer, imported = (tuple(name.split(".")[:depth]) for name in (module, target))
            needs[importer] |= {imported} - {importer}
    assert len(list(TopologicalSorter(needs).static_order())) > 10


def test_a_run_on_local_token_shards_imports_none_of_the_streamed_code(tmp_path):
    script = """
import sys, loader
next(iter(loader.make_dataloader(loader.SlidingWindowDataset(sys.argv[1], 8), 2)))
batches = loader.TokenLoader(sys.argv[1], 8, 2, packing="best_fit", device="cpu", steps=2)
list(batches), batches.stats(), batches.provenance(0), batches.load_state_dict(batches.state_dict())
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, prepare(tmp_path, [prose(1, 5)])]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "loader.stored" in modules and [name for name in modules if name.startswith(OPTIONAL)] == []


@pytest.mark.parametrize("name", ["TokenLoader", "Source", "SlidingWindowDataset", "make_dataloader"])
def test_every_public_argument_is_documented(name):
    public = getattr(loader, name)
    assert re.findall(r"^    \**(\w+): ", getdoc(public), re.MULTILINE) == list(signature(public).parameters)

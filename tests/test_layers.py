"""Imports run one way: commands -> stages -> core <- loader."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.support import prepare, prose, write_shards

ROOT = Path(__file__).parents[1]
TERMINAL = {"typer", "click", "rich"}
HEAVY = {"numpy", "numba", "llvmlite", "h5py", "pyarrow", "requests", "tokenizers", "huggingface_hub", "ray", "torch"}
FORBIDDEN = {
    "commands": {"loader", "torch"},
    "stages": {"commands", "loader", "torch", "ray", *TERMINAL},
    "core": {"commands", "stages", "loader", "torch", "ray", "numba", *TERMINAL},
    "loader": {"commands", "stages", "ray", "numba", *TERMINAL},
}


def layer(module):
    package, part, *_ = [*module.split("."), ""]
    return package if package != "corpus_cli" else part if part in ("stages", "core") else "commands"


def imports(path):
    """Every module that the file names, inside functions too."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imported_by(*arguments):
    """The packages and layers that a real process imports."""
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return set(map(layer, re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE)))


@pytest.mark.parametrize("name", FORBIDDEN)
def test_no_file_imports_against_the_direction_of_the_layers(name):
    paths = [*ROOT.glob("corpus_cli/**/*.py"), *ROOT.glob("loader/**/*.py")]
    own = [path for path in paths if layer(".".join(path.relative_to(ROOT).parts)) == name]
    assert own
    found = {(path.name, layer(module)) for path in own for module in imports(path) if layer(module) in FORBIDDEN[name]}
    assert found <= {("classifiers.py", "torch")}


@pytest.mark.parametrize("arguments", [["--help"], ["download", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    found = imported_by("-m", "corpus_cli", *arguments)
    assert "typer" in found and not found & {"stages", *HEAVY}


def test_a_build_imports_neither_torch_nor_the_loader(tmp_path):
    write_shards(tmp_path / "in", [prose(1, 5)])
    (tmp_path / "recipe.toml").write_text('[download]\nsources = "in"\n[tokenize]\ntokenizer = "bytes"')
    prepare(tmp_path / "first", [prose(1, 5)], dedup=True)  # While numba compiles, it imports other packages' plug-ins.
    found = imported_by("-m", "corpus_cli", "build", tmp_path / "recipe.toml", "--dir", tmp_path / "data")
    assert "h5py" in found and not found & {"torch", "loader", "ray", "pyarrow"}


def test_reading_token_shards_imports_nothing_that_prepares_them(tmp_path):
    script = """
import sys
from loader import SlidingWindowDataset, TokenLoader, make_dataloader
next(iter(make_dataloader(SlidingWindowDataset(sys.argv[1], 8), 2)))
next(iter(TokenLoader(sys.argv[1], 8, 2)))
"""
    found = imported_by("-c", script, prepare(tmp_path, [prose(1, 5)]))
    assert "torch" in found and not found & {"stages", "numba", "requests", "pyarrow", *TERMINAL}


@pytest.mark.parametrize("command", [["status"], ["tokenize", "--tokenizer", "bytes"]], ids=["status", "tokenize"])
def test_a_command_that_runs_no_kernel_does_not_import_numba(tmp_path, command):
    found = imported_by("-m", "corpus_cli", *command, "--dir", prepare(tmp_path, [prose(1, 5)], dedup=True))
    assert "stages" in found and not found & {"numba", "llvmlite"}

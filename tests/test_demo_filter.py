"""The second half of `make demo` runs as the Makefile has it, and shows a filter at work."""

import re
import shutil
from pathlib import Path

from tests.support import corpus

ROOT = Path(__file__).parents[1]


def test_the_demo_filter_rebuilds_to_its_lock_in_another_folder_and_explains_a_removal(tmp_path):
    for folder in ("configs", "manifests", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    lines = re.findall(r"^\t\$\(BIN\)/corpus (.*demo-filter)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    printed = {line.split()[0]: corpus(*line.split(), cwd=tmp_path).stdout for line in lines}
    reasons = {"curly_bracket", "dup_line_frac", "gopher_short_doc", "lorem_ipsum", "too_few_sentences", "where"}
    assert set(re.findall(r"^ +1  (\w+)$", printed["filter"], re.MULTILINE)) == reasons
    assert all(part in printed["explain"] for part in ("gopher_short_doc", "27", "50"))
    assert "7 of 14 documents kept" in (tmp_path / "build/demo-filter/report.html").read_text()
    corpus("pin", "manifests/again.lock", "--dir", "build/demo-filter", cwd=tmp_path)
    assert (tmp_path / "manifests/again.lock").read_bytes() == (ROOT / "manifests/demo-filter.lock").read_bytes()

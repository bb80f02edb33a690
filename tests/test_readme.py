"""The README's examples run as written, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_examples_in_the_readme_run(tmp_path):
    readme = (ROOT / "README.md").read_text()
    [commands] = [block for block in re.findall(r"```sh\n(.*?)```", readme, re.DOTALL) if block.startswith("corpus")]
    program = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in (["sh", "-ec", commands], [sys.executable, "-c", program]):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) == set(re.findall(r"print\(.*\)  # (.*)", program))
    assert (tmp_path / "data/report.html").exists()


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page.name

"""What the executors for clusters do in a workspace's folder. No cluster is needed."""

import sys
from types import SimpleNamespace

from corpus_cli import Ray
from corpus_cli.core.scratch import unique_name
from corpus_cli.executors.slurm import driver
from tests.folders import write


def test_slurm_clears_its_own_old_logs_and_none_of_the_users_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "KEEP_LOGS_SECONDS", -60)
    write(tmp_path / "slurm", {f"{unique_name()}/7_0_log.out": "Killed.", "scripts/train.sh": "srun train.py"})
    driver.Driver(tmp_path, {}, 1, 1, print).map(abs, [], print)
    assert [path.name for path in (tmp_path / "slurm").rglob("*")] == ["scripts", "train.sh"]


def test_ray_checks_the_workspace_that_a_tilde_stands_for(tmp_path, monkeypatch):
    checked, node = [], {"Alive": True, "Resources": {"CPU": 1}}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True, nodes=lambda: [node]))
    monkeypatch.setattr(Ray, "_check", lambda _, root, nodes: checked.append(root))
    monkeypatch.setenv("HOME", str(tmp_path))
    Ray("~/data")
    assert checked == [tmp_path / "data"]

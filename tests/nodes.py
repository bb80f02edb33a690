"""Processes that behave as other nodes of a shared file system."""

import errno
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def become(name, locks, folder):
    """`locks` is "gpfs" (flock stays on the node), "local" (so does fcntl), "refused" or "sound"."""
    from corpus_cli.core import scratch

    (own := Path(folder, f"node-{name}")).mkdir(exist_ok=True)
    tempfile.tempdir = str(own)
    digest = hashlib.sha256(name.encode()).hexdigest()
    scratch.this_node = lambda: f"{digest[:8]}-{digest[8:16]}-"
    flock, control, shadows = fcntl.flock, fcntl.fcntl, {}

    def local_flock(file, operation):
        shadow = (own / str(os.fstat(file).st_ino)).open("ab") if operation & ~fcntl.LOCK_NB != fcntl.LOCK_UN else None
        if shadow:
            flock(shadow, operation)
            shadows[file] = shadow
        else:
            flock(shadows.pop(file), operation)

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def shared_control(file, command, *rest):
        is_on_node = os.readlink(f"/proc/self/fd/{file}").startswith(str(own))
        if command not in (fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW) or is_on_node:
            return control(file, command, *rest)
        return refuse() if locks == "refused" else None

    if locks != "sound":
        fcntl.flock = refuse if locks == "refused" else local_flock
    if locks in ("local", "refused"):
        fcntl.fcntl = shared_control


def on_node(name, locks, folder, script, *arguments):
    first = f"import sys, tests.nodes; tests.nodes.become({name!r}, {locks!r}, {str(folder)!r})\n"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", first + script, *map(str, arguments)], text=True, cwd=ROOT, **pipes)


def ended(process, given=""):
    """What it printed. It must succeed."""
    try:
        output, log = process.communicate(given, timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, log
    return output


def read_only(*folders):
    """What goes before a command for which these folders are mounted read-only. Permissions would not stop root."""
    mounts = [f'mount --bind "${i}" "${i}" && mount -o remount,ro,bind "${i}"' for i in range(1, len(folders) + 1)]
    script = " && ".join([*mounts, f'shift {len(folders)} && exec "$@"'])
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *map(str, folders)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("read-only folders are not tested: no mount namespace can be made here")
    return prefix

"""A real nginx on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
ABSENT = "nginx is neither on PATH nor in /usr/sbin"

# One process that keeps its user, so that it reads whatever its caller can.
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    sendfile on;
    {scratch}
    server {{ listen 127.0.0.1:{port}; root "{folder}"; {directives} }}
}}
"""


@contextmanager
def nginx(folder: Path, directives: str = ""):
    """Serve a folder, and yield the base URL. `directives` go into the server block."""
    if not NGINX:
        raise FileNotFoundError(ABSENT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        scratch = " ".join(f"{kind}_temp_path {home};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        config = CONFIG.format(scratch=scratch, port=port, folder=Path(folder).resolve(), directives=directives)
        Path(home, "nginx.conf").write_text(("user root;" if os.geteuid() == 0 else "") + config)
        with subprocess.Popen([NGINX, "-p", home, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                while not Path(home, "nginx.pid").exists():  # It is written once the port is bound.
                    if process.poll() is not None:
                        raise RuntimeError(f"nginx ended with status {process.returncode}")
                    time.sleep(0.01)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()

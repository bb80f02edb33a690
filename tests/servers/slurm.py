"""A real Slurm of three nodes on this host, in a network namespace that has only loopback.

The partition `main` has the nodes `a` and `b`, with two CPUs each. The node `blind`, in a partition of that name,
sees an empty folder in place of `Slurm.hidden`.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait=1
MessageTimeout=60
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=4000
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=4000
NodeName=blind NodeHostname=localhost NodeAddr=127.0.0.1 Port=7003 CPUs=2 RealMemory=4000
PartitionName=main Nodes=a,b Default=YES MaxTime=60
PartitionName=blind Nodes=blind
"""
# It is the first process of its namespace, so the kernel ends all the others once its standard input closes.
START = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, no name resolves.
mkdir state a b blind hidden
slurmctld -D >&2 &
slurmd -D -N a >&2 &
slurmd -D -N b >&2 &
unshare --mount sh -c 'mount -t tmpfs none hidden && exec slurmd -D -N blind' >&2 &
timeout 90 sh -c 'until [ "$(sinfo -h -N -t idle -o %T | grep -cx idle)" = 3 ]; do sleep 0.1; done'
timeout 90 srun true >&2
echo up
read -r line || true
"""


class Slurm:
    def __init__(self, holder, folder, as_user):
        self.hidden = folder / "hidden"
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", *["--user", "--preserve-credentials"] * as_user]
        self.inside += ["env", f"SLURM_CONF={folder}/slurm.conf"]

    def __call__(self, *command):
        done = subprocess.run([*self.inside, *map(str, command)], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def jobs(self, states="all"):
        """Each job's id and name."""
        return dict(line.split() for line in self("squeue", "-h", "-t", states, "-o", "%i %j").splitlines())


@contextmanager
def running_slurm():
    """Raises OSError where it cannot start."""
    if absent := [name for name in ("slurmctld", "slurmd", "sbatch", "ip") if not shutil.which(name, path=PATH)]:
        raise FileNotFoundError(f"{absent[0]} is not installed")
    as_user = os.getuid() != 0
    namespaces = ["unshare", *["--map-root-user"] * as_user, "--net", "--uts", "--pid", "--fork", "--mount-proc"]
    with tempfile.TemporaryDirectory(dir="/tmp") as name, tempfile.TemporaryFile("w+") as log:  # Short, for sockets.
        (configuration := Path(name, "slurm.conf")).write_text(CONFIGURATION.format(folder=name))
        options = {"env": {"PATH": PATH, "SLURM_CONF": str(configuration)}, "cwd": name, "text": True}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen([*namespaces, "bash", "-c", START], **options, **pipes) as holder:
            if holder.stdout.readline() != "up\n":
                log.seek(0)
                raise ChildProcessError(log.read()[-1000:])
            yield Slurm(holder, Path(name), as_user)

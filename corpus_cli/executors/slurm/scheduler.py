"""Slurm's commands. submitit writes and submits a job. It follows one by `sacct`, which needs accounting; we do not."""

import io
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, NamedTuple

from corpus_cli.core.errors import CorpusError, Flag, UsageError, suggestion
from corpus_cli.core.settings import require

TIMEOUT = 300  # Seconds for one command.
_ENDED_STATES = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "LOST",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
]
# Reasons for which a job would wait in the queue for ever.
_HOPELESS = re.compile(r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|NeverSatisfied|PerJob|requeued.held")
_RESERVED_OPTIONS = [
    "array",
    "clusters",
    "error",
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "open-mode",
    "output",
    "requeue",
    "signal",
    "wait",
    "wrap",
]
_FLAGS = {"partition": "partition", "time": "time", "mem": "memory", "account": "account", "cpus-per-task": "cpus"}
# The SBATCH_ variables that are not named as their options are.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


class State(NamedTuple):
    name: str = "LOST"  # Slurm forgets a job some minutes after its end.
    node: str = ""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED_STATES

    @property
    def is_hopeless(self) -> bool:
        return self.name == "PENDING" and bool(_HOPELESS.search(self.reason))


def sbatch_options(
    partition: str | None, time: str | int | None, memory: str | None, account: str | None, others: Iterable[str]
) -> dict[str, Any]:
    """The options by their long names. One without a value is True."""
    options: dict[str, Any] = {"partition": partition, "account": account}
    if time is not None:
        forms = " must be minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS, such as 90, 4:00:00 or 1-12"
        require(re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", str(time)), (Flag("slurm_time"), forms))
        options["time"] = str(time)
    if memory is not None:
        if not (size := re.fullmatch(r"(\d+) ?(?:([KMGT])(?:I?B)?)?", str(memory).upper())):
            raise UsageError((Flag("slurm_memory"), " must be a whole size, such as 64G, or 0 for all of the node's"))
        options["mem"] = size[1] + (size[2] or "")
    for option in [others] if isinstance(others, str) else others:
        name, has_value, value = option.removeprefix("--").partition("=")
        form = f" takes a long option of sbatch, such as qos=high or exclusive, not {option!r}"
        require(re.fullmatch(r"[a-z][a-z-]+", name), (Flag("slurm_option"), form))
        require(name not in _FLAGS, (f"give {name} as ", Flag(f"slurm_{_FLAGS.get(name)}")))
        require(name not in _RESERVED_OPTIONS, ("corpus sets ", name, " itself; leave out that ", Flag("slurm_option")))
        options[name] = value if has_value else True
    for name, value in options.items():
        require(str(value).isprintable(), f"Slurm's {name} must be one line of text, not {value!r}")
    return {name: value for name, value in options.items() if value is not None}


def _run(*command: str) -> str:
    # A user's defaults for these commands could hide our jobs. In a session of its own, Ctrl-C does not reach it.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=env, timeout=TIMEOUT, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise CorpusError(f"{command[0]} gave no answer in {TIMEOUT} s", "check the cluster with `sinfo`") from None
    if done.returncode and "Invalid job id" not in done.stderr:
        raise CorpusError(f"{command[0]} failed ({last_line(done.stderr)})", "check the cluster with `sinfo`")
    return done.stdout


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def check_installed() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise CorpusError("--executor slurm needs the extra `slurm`; run `pip install submitit`") from None
    for program in ("sbatch", "sinfo", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise CorpusError(f"there is no `{program}` on the PATH", "run this on a node of the Slurm cluster")


def node_cpus(partitions: str | None) -> int:
    """The CPUs of the smallest node in these partitions, or in the default one."""
    rows = [line.split() for line in _run("sinfo", "--all", "--noheader", "--exact", "--format=%P %c").splitlines()]
    known = {name.rstrip("*") for name, _ in rows}
    partitions = partitions or os.environ.get("SBATCH_PARTITION")
    wanted = partitions.split(",") if partitions else [name[:-1] for name, _ in rows if name.endswith("*")]
    require(wanted, ("this cluster has no default partition; name one with ", Flag("slurm_partition")))
    for name in wanted:
        require(name in known, f"Slurm has no partition {name!r}; {suggestion(name, known)}")
    return max(1, min(int(cpus.rstrip("+")) for name, cpus in rows if name.rstrip("*") in wanted))


@contextmanager
def _own_environment(options: Iterable[str]) -> Iterator[None]:
    """Hide the variables that would overrule these options, and those of a job in which the driver runs."""
    names = {f"SBATCH_{_VARIABLES.get(name, name).upper().replace('-', '_')}" for name in options}
    if "SLURM_JOB_ID" in os.environ:
        names |= {name for name in os.environ if re.match(r"SLURMD?_(?!CONF|JWT)|SRUN_|SUBMITIT_", name)}
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def submit(folder: Path, name: str, cpus: int, options: dict[str, Any], main: Callable[..., Any], *values: Any) -> Any:
    """submitit's job, which has a `job_id` and `paths`."""
    import submitit

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(
        job_name=name,
        cpus_per_task=cpus,
        time=None,
        wckey=None,
        use_srun=False,
        stderr_to_stdout=True,
        additional_parameters=options | {"no-requeue": True},
    )
    try:
        # submitit prints each error before it raises it.
        with _own_environment([*_RESERVED_OPTIONS, *options]), redirect_stderr(io.StringIO()):
            return executor.submit(main, *values)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        said = " ".join(str(error).replace("sbatch: error: ", "").split())[:500]
        raise CorpusError(f"Slurm refused a job of {cpus} CPUs ({said})", "check the --slurm flags") from None


def states(ids: list[str]) -> dict[str, State]:
    lines = _run("squeue", "--all", "--noheader", "--states=all", f"--jobs={','.join(ids)}", "--format=%i|%T|%B|%r")
    found = {row[0]: State(*row[1:]) for line in lines.splitlines() if len(row := line.split("|", 3)) == 4}
    return {each: found.get(each, State()) for each in ids}


def cancel(*which: str) -> None:
    """A job that this misses ends by itself, for want of the driver."""
    with suppress(CorpusError):
        _run("scancel", "--quiet", *which)

"""Which of a job's processes this one is. With a wrong answer, several of them would train on the same rows."""

import os
import warnings
from dataclasses import dataclass

from torch import distributed

from corpus_cli.core.errors import UsageError
from corpus_cli.core.settings import require
from loader.arguments import whole_number

# The innermost launcher comes first: torchrun may run under mpirun or srun, and mpirun starts its daemons with srun.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, Accelerate, DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),  # MVAPICH
    ("PMI_RANK", "PMI_SIZE"),  # MPICH, Intel MPI
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),  # jsrun
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),  # flux run
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # srun. SLURM_NTASKS is also set for a lone sbatch script.
)
# These launchers give a rank and no size: PMIx, Cray's mpiexec, and Hydra with -pmi-port.
LONE_RANKS = ("PMIX_RANK", "PALS_RANKID", "PMI_ID")


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    require(not value or value.isdecimal(), f"{name} is {value!r}, not a whole number; mend it, or unset it")
    return int(value) if value else None


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _find(given_rank: int | None, given_size: int | None) -> tuple[int, int, str]:
    """This process's rank, the job's size, and where they came from, for error messages."""
    if _has_group():
        return distributed.get_rank(), distributed.get_world_size(), "the process group"
    found, halves = (0, 1, "no launcher's variables"), []
    for rank_name, size_name in LAUNCHERS:
        rank, size = _variable(rank_name), _variable(size_name)
        if rank is not None and size is not None:
            found = rank, size, f"{rank_name} and {size_name}"
            break
        halves.append((rank_name, rank, size_name, size))
    # One variable of a pair shows that there are other processes, and must not be passed over.
    for rank_name, rank, size_name, size in halves:
        if size and size > 1 and size != found[1]:
            problem = f"{size_name} is set and {rank_name} is not; give rank=, or call init_process_group first"
            require(given_rank is not None, problem)
            return found[0], size, size_name
        if rank and rank != found[0] and given_rank is None:
            problem = f"{rank_name} is set and {size_name} is not; give world_size=, or call init_process_group first"
            require(given_size, problem)
            return rank, given_size or 1, rank_name
    is_unknown = len(halves) == len(LAUNCHERS) and given_rank is None
    return (is_unknown and _lone_rank(given_size)) or found


def _lone_rank(given_size: int | None) -> tuple[int, int, str] | None:
    """For launchers that set no size. A rank above 0 needs the user's `world_size`, and 0 counts only with one."""
    # An sbatch script has a SLURM_PROCID of 0, and is no rank of a larger job.
    for name in (*LONE_RANKS, *(rank_name for rank_name, _ in LAUNCHERS if rank_name != "SLURM_PROCID")):
        if (rank := _variable(name)) is not None and (rank or given_size):
            fix = "give world_size=, or call init_process_group first"
            require(given_size, f"{name} is set, and nothing gives the job's size; {fix}")
            return rank, given_size or 1, name
    return None


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    given_rank: bool
    given_size: bool
    origin: str  # Where the values that the user did not give came from.

    @staticmethod
    def of(rank: int | None, size: int | None) -> "Ranks":
        size = None if size is None else whole_number("world_size", size)
        rank = (0 if size == 1 else None) if rank is None else whole_number("rank", rank, 0)
        given, origin = (rank is not None, size is not None), ""
        if rank is None or size is None:
            found_rank, found_size, origin = _find(rank, size)
            require(size in (None, found_size), f"world_size={size} is not this job's; give rank= as well")
            rank, size = found_rank if rank is None else rank, found_size
        require(rank < size, f"rank must be under world_size ({size}), not {rank}")
        return Ranks(rank, size, *given, origin)

    def confirm(self) -> bool:
        """Whether the rank and size are certain now. It raises if a process group contradicts what was detected."""
        is_given = self.given_rank and self.given_size
        if not _has_group():
            return is_given
        rank, size = distributed.get_rank(), distributed.get_world_size()
        if self.given_rank and size == self.size and rank != self.rank:  # Not an error, as ranks may be permuted.
            warnings.warn(
                f"rank={self.rank} was given, but the process group makes this rank {rank} of {size}. Unless each of "
                f"the {size} processes gives another rank, rows are repeated and skipped. If it is the local rank, "
                "leave it out; with tensor or pipeline parallelism, give the data-parallel world_size= too",
                stacklevel=1,
            )
        if not is_given and (size != self.size or (rank != self.rank and not self.given_rank)):
            raise UsageError(
                f"this loader took itself for rank {self.rank} of {self.size}, from {self.origin}, but the process "
                f"group makes it rank {rank} of {size}",
                "make the loader after init_process_group, or give it rank= and world_size=",
            )
        return True

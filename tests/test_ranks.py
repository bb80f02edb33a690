"""Each process finds its own rank, whatever launched it."""

from contextlib import contextmanager
from itertools import islice

import pytest
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

from loader import TokenLoader
from tests.support import prepare, prose
from tests.test_token_loader import T, rows_of

SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=4"
SRUN = "SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("ranks"), [prose(0, 10)])


@pytest.fixture
def launch(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*pair.split("=")) for pair in variables.split()]


@contextmanager
def process_group(rank, size):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("variables", "given", "rank", "size"),
    [
        ("RANK=3 WORLD_SIZE=4", {}, 3, 4),
        ("RANK=3 WORLD_SIZE=4", {"world_size": 1}, 0, 1),
        ("RANK=3 WORLD_SIZE=4", {"rank": 1, "world_size": 2}, 1, 2),
        ("WORLD_SIZE=4", {"rank": 2}, 2, 4),
        ("RANK=2", {"world_size": 4}, 2, 4),
        ("RANK= WORLD_SIZE=", {}, 0, 1),
        (SBATCH, {}, 0, 1),
        (f"{SRUN} FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4", {}, 3, 4),
        ("JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 PMIX_RANK=3", {}, 3, 4),
        ("PALS_RANKID=3", {"world_size": 4}, 3, 4),
        ("PALS_RANKID=0", {"world_size": 4}, 0, 4),
        ("PMI_RANK=0", {"world_size": 4}, 0, 4),
        ("RANK=0", {"world_size": 4}, 0, 4),
        ("PMIX_RANK=0", {}, 0, 1),
        (SRUN, {}, 1, 2),
        (f"{SRUN} WORLD_SIZE=2", {}, 1, 2),
        (f"{SRUN} RANK=5 WORLD_SIZE=8", {}, 5, 8),
        (f"{SRUN} OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8", {}, 6, 8),
        (f"{SRUN} PMI_RANK=2 PMI_SIZE=4", {}, 2, 4),
        (f"{SBATCH} MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4", {}, 3, 4),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 RANK=7 WORLD_SIZE=8", {}, 7, 8),
    ],
)
def test_a_process_reads_the_share_that_its_innermost_launcher_gives_it(root, launch, variables, given, rank, size):
    whole = rows_of(TokenLoader(root, T, 8, steps=1))
    launch(variables)
    assert rows_of(TokenLoader(root, T, 8, steps=1, **given)) == whole[8 // size * rank : 8 // size * (rank + 1)]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("WORLD_SIZE=4", "WORLD_SIZE is set and RANK is not"),
        (f"{SRUN} WORLD_SIZE=8", "WORLD_SIZE is set and RANK is not"),
        ("RANK=2", "RANK is set and WORLD_SIZE is not"),
        ("PMIX_RANK=2", "PMIX_RANK is set, and nothing gives the job's size"),
        (f"{SBATCH} PALS_RANKID=2", "PALS_RANKID is set, and nothing gives the job's size"),
        ("PMI_RANK=2", "PMI_RANK is set and PMI_SIZE is not"),
        ("RANK=$SLURM_PROCID WORLD_SIZE=4", "RANK is '.SLURM_PROCID', not a whole number"),
    ],
)
def test_variables_that_leave_the_rank_in_doubt_are_refused(root, launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        TokenLoader(root, T, 8)


@pytest.mark.parametrize("served", [0, 2])
@pytest.mark.parametrize(("variables", "given"), [("", {}), ("", {"rank": 0}), (SRUN, {}), (SRUN, {"world_size": 2})])
def test_a_process_group_that_contradicts_the_guess_stops_the_run(root, launch, variables, given, served):
    launch(variables)
    list(islice(batches := iter(TokenLoader(root, T, 8, **given)), served))
    with process_group(0, 2), pytest.raises(ValueError, match="rank 0 of 2; make the loader after init_process_group"):
        next(batches)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("given", [{}, {"world_size": 1}, {"rank": 1}, {"rank": 3, "world_size": 4}])
def test_a_process_group_leaves_a_right_guess_and_a_given_rank_alone(root, launch, given):
    launch(SRUN)
    expected, loader = rows_of(TokenLoader(root, T, 8, steps=3, **given)), TokenLoader(root, T, 8, steps=3, **given)
    with process_group(1, 2):
        assert rows_of(loader) == expected


def test_a_process_group_wins_over_the_variables(root, launch):
    launch(SRUN)
    with process_group(3, 4):
        loader = TokenLoader(root, T, 8)
    assert (loader.rank, loader.world_size) == (3, 4)


@pytest.mark.parametrize("given", [{"rank": 1}, {"rank": 1, "world_size": 4}])
def test_a_local_rank_in_place_of_the_groups_is_pointed_out(root, given):
    """On the second of two nodes, it would repeat the first node's rows and skip its own."""
    with process_group(3, 4), pytest.warns(UserWarning, match="rank=1 was given.*rank 3 of 4") as caught:
        assert len(list(TokenLoader(root, T, 8, steps=2, **given))) == 2
    assert len(caught) == 1

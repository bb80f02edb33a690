"""SlidingWindowDataset and make_dataloader, against plain slices."""

import os
import pickle
import resource
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, DistributedSampler

from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.workspace import Workspace
from loader import CorpusError, SlidingWindowDataset, TokenLoader, make_dataloader
from tests.support import prepare, prose, stored_documents


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Some shards are shorter than a window, and one is empty."""
    shards = [prose(0, 9, (3, 30)), ["a"], [" "], ["bc"], prose(1, 20, (3, 30))]
    return prepare(tmp_path_factory.mktemp("windows"), shards, validation_fraction=0.2)


def ids_of(root, split="train"):
    return [token for document in stored_documents(root, split) for token in document]


def slices(ids, length, stride=None):
    starts = range(0, len(ids) - length, stride or length)
    return [(ids[start : start + length], ids[start + 1 : start + length + 1]) for start in starts]


def pairs_of(batches):
    return [pair for inputs, targets in batches for pair in zip(inputs.tolist(), targets.tolist())]


def test_count_windows_counts_the_slices_that_fit():
    for size in range(30):
        for length, stride in np.ndindex(6, 6):
            expected = len(slices(range(size), length + 1, stride + 1))
            assert SlidingWindowDataset.count_windows(size, length + 1, stride + 1) == expected


@pytest.mark.parametrize("kind", [None, list, np.array, torch.tensor])
@pytest.mark.parametrize(("length", "stride"), [(1, None), (16, None), (16, 1), (16, 5), (7, 40), (1000, 333)])
def test_windows_are_plain_slices_of_one_stream(root, kind, length, stride):
    ids = ids_of(root)
    dataset, expected = SlidingWindowDataset(kind(ids) if kind else root, length, stride), slices(ids, length, stride)
    assert len(dataset) == len(expected)
    assert pairs_of(make_dataloader(dataset, 7, shuffle=False, drop_last=False)) == expected
    for index in (0, len(expected) // 2, -1):
        assert tuple(tensor.tolist() for tensor in dataset[index]) == expected[index]
    with pytest.raises(IndexError):
        dataset[len(expected)]


def test_an_epoch_serves_each_window_once_in_the_order_of_its_seed():
    dataset = SlidingWindowDataset(np.arange(10_003, dtype=np.uint16), 2, 1)

    def order(**arguments):
        return [inputs[0] for inputs, _ in pairs_of(make_dataloader(dataset, 48, **arguments))]

    whole = order(drop_last=False)
    assert sorted(whole) == list(range(10_001)) != whole
    assert order() == whole[: 10_001 // 48 * 48]
    assert order(base_seed=3, epoch=2) == order(base_seed=5) != order(base_seed=3, epoch=1)


def test_batches_are_contiguous_int64_from_a_real_dataloader(root):
    batches = make_dataloader(dataset := SlidingWindowDataset(root, 16), 4)
    assert isinstance(batches, DataLoader) and batches.batch_size == 4
    assert len(batches) == len(list(batches)) == len(dataset) // 4
    inputs, targets = next(iter(batches))
    assert {(t.dtype, t.shape, t.is_contiguous()) for t in (inputs, targets)} == {(torch.int64, (4, 16), True)}
    targets.fill_(-100)
    assert inputs.min() >= 0


def test_the_dataset_works_with_the_samplers_and_collation_of_torch(root):
    dataset, expected = SlidingWindowDataset(root, 16), slices(ids_of(root), 16)
    assert pairs_of(DataLoader(dataset, 5)) == expected
    sampler = DistributedSampler(dataset, num_replicas=2, rank=1)
    assert pairs_of(make_dataloader(dataset, 5, sampler=sampler, drop_last=False)) == [expected[i] for i in sampler]
    assert set(make_dataloader(dataset, 5, collate_fn=len)) == {5}


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_change_no_batch(root, start):
    dataset = SlidingWindowDataset(root, 16)
    alone = pairs_of(make_dataloader(dataset, 8, epoch=1))
    assert pairs_of(make_dataloader(dataset, 8, epoch=1, num_workers=2, multiprocessing_context=start)) == alone


def test_a_pickle_holds_no_ids(root, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(100_000, dtype=np.uint32))
    for data in (root, np.load(tmp_path / "ids.npy", mmap_mode="r")):
        dataset = SlidingWindowDataset(data, 100)
        expected = pairs_of(make_dataloader(dataset, 2))
        assert len(packed := pickle.dumps(dataset)) < 1000
        assert pairs_of(make_dataloader(pickle.loads(packed), 2)) == expected


def test_a_slice_of_a_memory_map_keeps_its_place_in_a_pickle(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1000))
    dataset = SlidingWindowDataset(np.load(tmp_path / "ids.npy", mmap_mode="r")[500:], 4)
    assert pickle.loads(pickle.dumps(dataset))[0][0].tolist() == [500, 501, 502, 503]


def test_ten_thousand_shards_are_read_under_a_limit_of_256_open_files(tmp_path):
    workspace = Workspace(prepare(tmp_path, [[f"text {'x' * number}"] for number in range(7)]))
    manifest, shards = workspace.require(TokenizeManifest), []
    documents = stored_documents(workspace.root)
    for number in range(10_000):
        shard, path = manifest.shards[number % 7], f"tokens/link-{number}.h5"
        os.link(workspace.root / shard.train.path, workspace.root / path)
        shards.append(replace(shard, name=f"link-{number}", train=replace(shard.train, path=path)))
    workspace.publish(replace(manifest, shards=shards))
    expected = sorted(slices([token for number in range(10_000) for token in documents[number % 7]], 64))

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        dataset = SlidingWindowDataset(workspace.root, 64)
        assert sorted(pairs_of(make_dataloader(dataset, 32, drop_last=False))) == expected
        (batch,) = TokenLoader(workspace.root, 64, len(expected), steps=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(pairs_of([batch.values()])) == expected
    assert len(pickle.dumps(dataset)) < 1000


def test_the_validation_split_comes_whole_and_in_order(root):
    dataset = SlidingWindowDataset(root, 16, split="validation")
    assert len(dataset) % 7
    assert pairs_of(make_dataloader(dataset, 7, epoch=3)) == slices(ids_of(root, "validation"), 16)


@pytest.mark.parametrize("opener", [SlidingWindowDataset, TokenLoader])
@pytest.mark.parametrize(
    ("damage", "message"), [("edit", "tokenize.json was edited"), ("cut", r"\.h5 has 100 bytes"), ("delete", "missing")]
)
def test_a_damaged_workspace_is_refused_on_opening(root, tmp_path, opener, damage, message):
    copy = shutil.copytree(root, tmp_path / "copy")
    manifest, shard = copy / "manifests/tokenize.json", sorted(copy.glob("tokens/*.h5"))[0]
    if damage == "edit":
        manifest.write_text(manifest.read_text().replace("part-000.jsonl", "part-009.jsonl"))
    elif damage == "cut":
        os.truncate(shard, 100)
    else:
        shard.unlink()
    with pytest.raises(CorpusError, match=message):
        opener(copy, 16)


def test_a_rebuild_beside_a_run_never_changes_its_data(tmp_path):
    root = prepare(tmp_path, [prose(0, 5)])
    dataset, expected = SlidingWindowDataset(root, 16), slices(ids_of(root), 16)
    prepare(tmp_path, [prose(0, 5), prose(1, 5)])
    assert pairs_of(make_dataloader(dataset, 1, shuffle=False)) == expected
    with pytest.raises(CorpusError, match="tokenized anew"):
        pickle.loads(pickle.dumps(dataset))[0]


@pytest.mark.parametrize("size", [1, 16, 64])
def test_a_corpus_too_short_for_one_batch_says_so(size):
    with pytest.raises(ValueError, match=f"too short for one batch: its {size} tokens .* lower batch_size"):
        make_dataloader(SlidingWindowDataset(np.arange(size), 16), 4)


@pytest.mark.parametrize("data", [np.zeros((4, 4), int), np.zeros(9), None])
def test_an_array_must_hold_ids_in_one_dimension(data):
    with pytest.raises(ValueError, match="1-D array of integers"):
        SlidingWindowDataset(data, 2)


@pytest.mark.parametrize("data", [[], np.zeros(0, np.uint16), torch.zeros(0, dtype=torch.int64)])
def test_empty_ids_are_refused(data):
    with pytest.raises(ValueError, match="holds no ids"):
        SlidingWindowDataset(data, 2)


def test_count_windows_takes_its_arguments_by_either_name():
    count = SlidingWindowDataset.count_windows
    assert count(num_ids=10, context_length=4, stride=2) == count(N=10, T=4, stride=2) == count(10, 4, 2) == 3
    assert (count(10, context_length=4), count(np.uint32(3), 4)) == (2, 0)
    with pytest.raises(ValueError, match="once each"):
        count(10, 4, num_ids=10)


def test_numbers_past_int64_do_not_wrap_around(root):
    dataset = SlidingWindowDataset(root, 4, stride=2**64)
    assert [inputs.tolist() for inputs, _ in dataset] == [list(ids_of(root)[:4])]
    for indices in ([2**64], np.array([2**64 - 1], np.uint64)):
        with pytest.raises(IndexError):
            dataset.__getitems__(indices)

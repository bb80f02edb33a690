"""What the loader caches is checked before use, and a cache that cannot be used is named."""

import json
import os
import pwd
import random
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from corpus_cli.core.files import user_cache
from loader import CorpusError, Source, TokenLoader
from loader.stored import packing
from tests.streams import SHARDS, SPLIT, publish, stream, take
from tests.support import jsonl, prepare, prose, write_shards
from tests.test_streaming_sources import web  # noqa: F401
from tests.test_token_loader import rows_of

pytestmark = pytest.mark.filterwarnings("ignore:the packing index", "ignore:the windows of")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("packed"), [prose(seed, 40, (1, 12)) for seed in range(2)])


@pytest.fixture
def packed(monkeypatch):
    """One pass, with an index on disk."""
    monkeypatch.setattr(packing, "GROUP", 30)
    return lambda root, cache: TokenLoader(Source(root, max_epochs=1), 32, 1, packing="best_fit", cache_dir=cache)


def overwrite(path, data):
    """In place, and with the times put back, as a failing disk does."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    overwrite(path, data)


def index_files(cache):
    return sorted(path for path in cache.glob("packing/*/*") if path.stat().st_size)


@pytest.mark.parametrize("while_open", [False, True])
def test_a_flipped_bit_in_the_packing_index_changes_no_batch(root, tmp_path, packed, while_open):
    expected, rng = rows_of(packed(root, tmp_path)), random.Random(0)
    for path in index_files(tmp_path):
        sound, bits = path.read_bytes(), 8 * path.stat().st_size
        for bit in [0, 63, 127, bits - 1, bits - 128, *rng.sample(range(bits), 12)]:
            opened = packed(root, tmp_path) if while_open else None
            flip(path, bit)
            assert rows_of(opened or packed(root, tmp_path)) == expected
            overwrite(path, sound)  # An open loader has no more use for the last checksum.


@pytest.mark.parametrize("damage", [lambda data: data[:-16], lambda data: data[:-3], lambda data: b"", bytes.__len__])
def test_a_cut_or_zeroed_packing_index_is_made_again(root, tmp_path, packed, damage):
    expected = rows_of(packed(root, tmp_path))
    for path in index_files(tmp_path):
        path.write_bytes(bytes(damage(path.read_bytes())))
        assert rows_of(packed(root, tmp_path)) == expected


def test_no_index_is_made_from_damaged_offsets(root, tmp_path, packed):
    copy = shutil.copytree(root, tmp_path / "copy")
    file = json.loads((copy / "manifests/tokenize.json").read_text())["shards"][1]["train"]
    flip(copy / file["path"], 8 * (file["layout"]["offsets"] + 40))
    with pytest.raises(CorpusError, match=f"{file['path']} is damaged.*corpus tokenize"):
        packed(copy, tmp_path / "cache")
    assert index_files(tmp_path / "cache") == []


def edit(path, change):
    change(fields := json.loads(path.read_text()))
    path.write_text(json.dumps(fields))


def test_an_edited_listing_or_block_receipt_is_not_believed(tmp_path, web):  # noqa: F811
    expected = take(stream(Source(web.urls), tmp_path), 150)
    (listing,) = tmp_path.glob("listings/*.json")
    edit(listing, lambda fields: fields["files"].pop())
    for receipt in tmp_path.glob("blocks/*/receipt.json"):
        edit(receipt, lambda fields: fields.update(bad_records=7))
    loader = stream(Source(web.urls), tmp_path)
    assert np.array_equal(take(loader, 150), expected) and loader.stats()["bad_records"] == 0


def test_a_cache_with_no_checksums_still_serves_without_its_server(tmp_path, web):  # noqa: F811
    source = Source(web.urls, max_epochs=1)
    expected = take(stream(source, tmp_path, order_version=1))
    for path in [*tmp_path.glob("listings/*.json"), *tmp_path.glob("blocks/*/receipt.json")]:
        edit(path, lambda fields: (fields.pop("checksum"), fields.update(version=1)))
    web.files.clear()
    assert np.array_equal(take(stream(source, tmp_path, retries=0, order_version=1)), expected)


@pytest.mark.tokenizers
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("has_checksum", [True, False])
def test_an_edited_tokenizer_pin_is_not_believed(tmp_path, gpt2, has_checksum):
    paths = write_shards(tmp_path / "raw", SHARDS[:1])
    stream(paths[0], tmp_path, tokenizer="openai-community/gpt2")
    (pin,) = (path for path in tmp_path.glob("tokenizers/*.json") if not path.name.startswith("tokenizer"))
    edit(pin, lambda fields: (fields.update(eos_id=50254), has_checksum or fields.pop("checksum", None)))
    assert stream(paths[0], tmp_path, tokenizer="openai-community/gpt2").eos_id == 50256


@pytest.fixture
def homeless(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "CORPUS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


def test_a_user_with_no_home_folder_needs_one_only_for_a_cache(root, tmp_path, packed, homeless, monkeypatch):
    assert len(rows_of(TokenLoader(root, 32, 1, steps=2, tokenizer="bytes"))) == 2
    with pytest.raises(CorpusError, match=r"no home folder.*set CORPUS_CACHE"):
        packed(root, None)
    monkeypatch.setenv("CORPUS_CACHE", str(tmp_path))
    assert user_cache() == tmp_path and rows_of(packed(root, None)) and index_files(tmp_path)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [10, 1500, None], ids=["full", "nearly full", "not writable"])
@pytest.mark.parametrize("kind", ["packing", "local", "jsonl", "parquet"])
def test_a_cache_that_cannot_be_written_is_named_and_serves_once_it_can(root, hub, tmp_path, packed, kind, size):
    publish(hub, SHARDS[:1], "parquet" if kind == "parquet" else "jsonl")
    (local := tmp_path / "a.jsonl").write_bytes(jsonl(SHARDS[0]))

    def serve(cache):
        return take(packed(root, cache) if kind == "packing" else stream(local if kind == "local" else SPLIT, cache), 9)

    cache = tmp_path / "cache"
    if not size:
        cache.touch()  # Permissions would not stop root.
    message = f"the cache {cache} cannot be used .*cache_dir= or CORPUS_CACHE"
    with pytest.raises(CorpusError, match=message), files_of_at_most(size or resource.RLIM_INFINITY):
        serve(cache)
    if not size:
        cache.unlink()
    assert np.array_equal(serve(cache), serve(tmp_path / "sound"))


def test_a_raw_file_that_goes_missing_is_not_blamed_on_the_cache(tmp_path):
    (path,) = write_shards(tmp_path / "raw", SHARDS[:1])
    loader = stream(path, tmp_path / "cache")
    path.unlink()
    with pytest.raises(CorpusError, match=f"{path} cannot be read"):
        take(loader, 1)

"""A large shard is cut into parts, which give what one pass over it gives."""

import bz2
import gzip
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.core.query import spooling
from corpus_cli.core.settings import DedupSettings, DownloadSettings, ReadSettings, TokenizeSettings
from corpus_cli.core.shards import current_shards
from corpus_cli.core.tasks import SERIAL, Step, silent
from corpus_cli.core.text import parts as cutting
from corpus_cli.core.workspace import Workspace
from corpus_cli.executors import Processes, Threads
from corpus_cli.stages import offers, parts, shard_tasks
from corpus_cli.stages.dedup import dedup
from corpus_cli.stages.dedup.signatures import Signing
from corpus_cli.stages.download import download
from corpus_cli.stages.filter import filter
from corpus_cli.stages.prune import prune
from corpus_cli.stages.tokenize import _Tokenizing, tokenize
from tests.support import jsonl, prose, stored_documents

WHOLE = 1 << 40
BYTES = TokenizeSettings("bytes")
TEXTS = prose(0, 400, (15, 60))
CODECS = {"": bytes, ".zst": zstandard.compress, ".gz": gzip.compress, ".bz2": bz2.compress}


@pytest.fixture
def cut_at(monkeypatch):
    monkeypatch.setattr(cutting, "MIN_TEXT_PER_FOOTER", 0)
    return lambda size: monkeypatch.setattr(shard_tasks, "PART_BYTES", size)


@pytest.fixture
def made(monkeypatch):
    """The part, or None for a whole shard, of each `make` in this process."""
    calls = []

    def spy(make):
        return lambda task, shard, path: calls.append(shard.part) or make(task, shard, path)

    for task in (Signing, _Tokenizing):
        monkeypatch.setattr(task, "make", spy(task.make))
    return calls


def downloaded(root, *sources, dedup=False, **read):
    download(
        workspace := Workspace(root), DownloadSettings(tuple(map(str, sources)), ReadSettings(**read), dedup=dedup)
    )
    return workspace


def written(path, data):
    path.write_bytes(data)
    return path


def contents(workspace):
    files = (path for path in workspace.root.rglob("*") if path.is_file())
    return {workspace.relative(path): path.read_bytes() for path in files}


def awkward(rng):
    """JSONL with every oddity, and with duplicates so common that many lie at the borders of parts."""
    odd = [b"", b" \t", b"{broken", b'{"text": ""}', b'{"text": 7}', b'{"text": "\xff"}', b"\0\0", b'{"other": "x"}']
    long = " ".join(rng.sample(TEXTS, 30))
    texts = [*rng.choices(TEXTS[:150], k=250), long, "naïve 明天\u2028"]
    lines = jsonl(texts).split(b"\n")[:-1] + rng.choices(odd, k=40)
    rng.shuffle(lines)
    lines = [jsonl(TEXTS[-1:])[:-1], *lines, jsonl(TEXTS[-2:-1])[:-1]]
    data = b"".join(b"\xef\xbb\xbf" * (rng.random() < 0.1) + line + rng.choice([b"\n", b"\r\n"]) for line in lines)
    return rng.choice([data, data.rstrip(), data + b"\n\n"])


def awkward_parquet(rng, path):
    table = pa.table({"id": range(300), "text": rng.choices([*TEXTS[:150], *[None, " "] * 10], k=300)})
    with pq.ParquetWriter(path, table.schema) as writer:
        start = 0
        while start < len(table):
            writer.write_table(table.slice(start, rows := rng.choice([0, 1, 9, 40])))
            start += rows
    return path


@pytest.mark.parametrize("seed", range(6))
def test_parts_leave_the_very_files_that_one_pass_does(tmp_path, cut_at, seed):
    rng = random.Random(seed)
    suffix = [*CODECS][seed % len(CODECS)]
    data = awkward(rng)
    middle = rng.randrange(len(data))  # A second frame or member begins inside a line.
    sources = [written(tmp_path / f"a.jsonl{suffix}", CODECS[suffix](data[:middle]) + CODECS[suffix](data[middle:]))]
    sources += [written(tmp_path / "small.jsonl", jsonl(TEXTS[:2])), awkward_parquet(rng, tmp_path / "b.parquet")]
    sources += [shutil.copy(sources[0], tmp_path / f"twin.jsonl{suffix}")]
    judging = DedupSettings(decontaminate=(str(written(tmp_path / "eval.jsonl", jsonl(TEXTS[40:50]))),))
    encoding = TokenizeSettings(
        "bytes", bos_token=[None, "<bos>"][seed % 2], validation_fraction=[0.3, 0, 0.01][seed % 3]
    )
    found = []
    for size, executor in ((WHOLE, SERIAL), (rng.randint(2500, 7000), [SERIAL, Threads(3), Processes(3)][seed // 2])):
        cut_at(size)
        workspace, steps = downloaded(tmp_path / str(size), *sources, dedup=True, max_bad_fraction=0.5), []
        dedup(workspace, judging, executor)
        tokenize(workspace, encoding, executor, steps.append)
        found.append(contents(workspace))
        assert isinstance(steps[-1], Step) and steps[-1].done == steps[-1].total
        assert (workspace.tokens / "parts").exists() == (workspace.dedup / "parts").exists() == (size != WHOLE)
    assert found[1].keys() == found[0].keys()
    assert [name for name in found[0] if found[0][name] != found[1][name]] == []


FUNCTION = """
def clean(document):
    number = int(document.name.rpartition(":")[2])
    document.columns["late" if number > 100 else "early"] = number if number < 150 else number / 2
    if number % 7 < 3 and not 50 < number < 120:
        document.text = document.text.upper()
    if number % 11 == 0:
        document.drop("eleventh")
"""


@pytest.mark.parametrize("rules", [(), ("c4",)], ids=["some texts are stored", "every text is stored"])
def test_a_filter_in_parts_gives_the_same_measures_and_edits_to_later_stages(tmp_path, cut_at, made, rules):
    rng = random.Random(len(rules))
    texts = ["\n".join([*rng.sample(TEXTS, 6), *["no full stop"] * (n % 2)]) for n in range(130)]
    extras = [1, 2.5, {"a": 1}, {"b": [True]}, "x"]  # So that parts disagree on the field's type.
    records = [{"text": rng.choice(texts), "extra": extras[n // 40], "meta": {f"k{n // 70}": n}} for n in range(200)]
    lines = [json.dumps(record).encode() + b"\n" for record in records]
    lines[90:90] = [b"{broken\n", b"\n"]
    values = [datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Paris")), date.max, timedelta(3), Decimal("1.5"), b"\xff"]
    table = {"text": texts[:40]} | {f"field{n}": [value] * 40 for n, value in enumerate(values)}
    table["nested"] = pa.array([{"at": 1001}] * 40, pa.struct({"at": pa.timestamp("ns", "+01:00")}))
    pq.write_table(pa.table(table), tmp_path / "b.parquet", row_group_size=7)
    sources = [written(tmp_path / "a.jsonl.gz", gzip.compress(b"".join(lines))), tmp_path / "b.parquet"]
    steps = FilterSettings(rules=rules, python=(f"{written(tmp_path / 'own.py', FUNCTION.encode())}:clean",))
    found = []
    # The last of these cuts the edited texts at other places than the filter did.
    for sizes, executor in (((WHOLE, WHOLE), SERIAL), ((9000, 9000), Processes(2)), ((14000, 6000), SERIAL)):
        workspace = downloaded(tmp_path / str(sizes), *sources, dedup=True)
        cut_at(sizes[0])
        filtered = filter(workspace, steps, executor).manifest
        cut_at(sizes[1])
        made.clear()
        manifests = [filtered, dedup(workspace, executor=executor).manifest]
        manifests += [tokenize(workspace, TokenizeSettings("bytes", validation_fraction=0.3), executor).manifest]
        tables = [pq.read_table(workspace.root / shard.measures.path) for shard in filtered.shards]
        tables = [table.select(sorted(table.column_names)) for table in tables]
        found.append(([manifest.sha256 for manifest in manifests], tables))
        assert not list(workspace.root.glob("*/parts/*"))
    assert found[0] == found[1] == found[2]
    assert all(made) and len(made) > 20
    assert filtered.shards[0].edits.is_complete == bool(rules) and filtered.shards[0].reasons["eleventh"] > 5


def test_a_part_of_measures_can_name_no_other_type_than_records_hold():
    with pytest.raises(CorpusError, match="holds pathlib"):
        list(spooling.loaded(io.BytesIO(spooling.dumped([Path("a")]))))


def test_parts_hold_each_document_once_under_its_line_number(tmp_path, cut_at, made):
    cut_at(4000)
    (folder := tmp_path / "shards").mkdir()
    written(folder / "a.jsonl.gz", gzip.compress(jsonl(TEXTS)))
    tokenize(workspace := downloaded(tmp_path / "data", folder), BYTES)
    assert stored_documents(workspace.root) == [[*text.encode(), 256] for text in TEXTS]
    assert [line for part in made for line in range(part.first, part.stop)] == list(range(1, len(TEXTS) + 1))
    assert len(made) > 20


def test_other_formats_are_read_in_one_pass(tmp_path, cut_at, made):
    cut_at(4000)
    records = [{"text": text} for text in TEXTS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "one-group.parquet")
    sources = [written(tmp_path / "a.json", json.dumps(records, indent=1).encode()), tmp_path / "one-group.parquet"]
    tokenize(workspace := downloaded(tmp_path / "data", *sources), BYTES, Threads(3))
    wrapped = written(tmp_path / "b.json", json.dumps({"rows": records}).encode())
    tokenize(other := downloaded(tmp_path / "other", wrapped, text_field="rows.text"), BYTES)
    assert made == [None] * 3
    assert stored_documents(workspace.root) == 2 * stored_documents(other.root)


GOOD, BAD, LARGE = jsonl(TEXTS[:200]), b"{broken\n", jsonl(["x" * 3000])
FAULTS = {
    "too many bad": (GOOD + BAD * 3 + GOOD + BAD * 2, "5 of 405 records are bad, more than 1%; line 201"),
    "another field": (GOOD + GOOD.replace(b'"text"', b'"body"') * 2, "400 of 600 records are bad"),
    "the first of two": (GOOD + LARGE + GOOD + LARGE, "line 201: the record is over"),
    "a line past any part": (GOOD + jsonl(["x " * 3_000_000]) + GOOD, "line 201: the record is over"),
    "cut short": (GOOD + GOOD[:-20], "stops in the middle of line 400"),
    "a stream cut short": (gzip.compress(GOOD * 3)[:-100], "its gzip stream has no end"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_has_the_message_of_one_pass(tmp_path, cut_at, fault):
    data, expected = FAULTS[fault]
    workspace, messages = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl", data), max_record_size=2048), []
    for size, executor in ((WHOLE, SERIAL), (5000, Threads(3)), (6000, SERIAL)):
        cut_at(size)
        with pytest.raises(CorpusError, match=expected) as caught:
            tokenize(workspace, BYTES, executor)
        messages.append(str(caught.value))
        assert not list(workspace.tokens.glob("*.h5"))
    assert len(set(messages)) == 1


def test_a_part_of_bad_records_passes_if_the_shard_is_within_the_limit(tmp_path, cut_at):
    cut_at(4000)
    source = written(tmp_path / "a.jsonl", GOOD + (b"{broken" + b" " * 3000 + b"\n") * 4 + GOOD)
    assert tokenize(downloaded(tmp_path / "data", source), BYTES).manifest.shards[0].counts.bad == 4


@pytest.mark.parametrize("codec", ["", ".gz"])
def test_parts_of_a_changed_shard_are_not_used_once_it_is_mended(tmp_path, cut_at, codec):
    cut_at(4000)
    sound, changed = (CODECS[codec](jsonl(texts)) for texts in (TEXTS, [*TEXTS[:99], TEXTS[99].upper(), *TEXTS[100:]]))
    workspace = downloaded(tmp_path / "data", source := written(tmp_path / f"a.jsonl{codec}", sound))
    source.write_bytes(changed)  # The workspace holds a link to it.
    with pytest.raises(CorpusError, match="has changed: its sha256 is not the manifest's"):
        tokenize(workspace, BYTES)
    source.write_bytes(sound)
    tokenize(workspace, BYTES)
    assert stored_documents(workspace.root) == [[*text.encode(), 256] for text in TEXTS]


STALLING = """
import sys, time
from corpus_cli import Processes, TokenizeSettings, Workspace, tokenize
from corpus_cli.stages import shard_tasks
from corpus_cli.stages.tokenize import _Tokenizing
shard_tasks.PART_BYTES, make = 4000, _Tokenizing.make
_Tokenizing.make = lambda task, shard, path: time.sleep(60) if shard.part.first > 200 else make(task, shard, path)
tokenize(Workspace(sys.argv[1]), TokenizeSettings("bytes"), Processes(int(sys.argv[2])))
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_run_keeps_its_finished_parts_and_checks_them(tmp_path, cut_at, made, workers):
    cut_at(4000)
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl.zst", zstandard.compress(jsonl(TEXTS))))
    tokenize(workspace, TokenizeSettings("bytes", bos_token="<bos>"))
    every, folder = [part.first for part in made], workspace.tokens / "parts"
    with subprocess.Popen([sys.executable, "-c", STALLING, workspace.root, str(workers)]) as process:
        while len(list(folder.glob("*.json"))) < 5:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    prune(workspace)
    assert not list(workspace.root.glob("offers*")) and not list(folder.glob(".*"))
    receipts = list(folder.glob("*.json"))
    with receipts[0].with_suffix(".h5").open("r+b") as file:
        file.seek(4100)
        file.write(b"\xff\xff")
    made.clear()
    tokenize(workspace, BYTES)
    assert len(made) == len(every) - len(receipts) + 1 <= len(every) - 4
    assert stored_documents(workspace.root) == [[*text.encode(), 256] for text in TEXTS]
    assert not list(folder.iterdir())


def test_prune_frees_the_parts_of_settings_that_were_given_up(tmp_path, cut_at):
    def interrupt(step):
        if isinstance(step, Step) and step.done > 20_000:
            raise KeyboardInterrupt

    cut_at(4000)
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl", jsonl(TEXTS)), dedup=True)
    for stage, given_up, kept in (
        (dedup, DedupSettings(shingle_width=3), DedupSettings()),
        (tokenize, TokenizeSettings("bytes", bos_token="<bos>"), BYTES),
    ):
        with pytest.raises(KeyboardInterrupt):
            stage(workspace, given_up, SERIAL, interrupt)
        stage(workspace, kept)
    left = sorted(workspace.root.glob("*/parts/*"))
    assert {path.parent.parent.name for path in left} == {"dedup", "tokens"}
    assert prune(workspace) == left


def test_a_shard_that_was_done_in_one_pass_is_not_done_again(tmp_path, cut_at):
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl", jsonl(TEXTS)))
    tokenize(workspace, BYTES)
    cut_at(4000)
    assert tokenize(workspace, BYTES, Threads(3)).shards_tokenized == 0


@dataclass(frozen=True)
class Watched(Signing):
    """Slow signing, which notes who made each part and how many copies lay on disk then."""

    def make(self, shard, receipt_path):
        copies = len({path.stem for path in shard.root.glob("offers*/*/*") if path.suffix in (".copy", ".spare")})
        with Path(shard.root, "log").open("a") as log:
            log.write(f"{os.getpid()} {shard.part.first} {copies}\n")
        time.sleep(0.02)
        return super().make(shard, receipt_path)


@pytest.mark.parametrize("workers", [1, 3])
def test_every_worker_takes_parts_and_few_are_copied_at_a_time(tmp_path, cut_at, workers):
    cut_at(3000)
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(TEXTS))))
    shards = current_shards(workspace.chain())
    shard_tasks.run_on_shards(Watched(5, 128, False, None), shards, Processes(workers), silent)
    makers, firsts, copies = zip(
        *(map(int, line.split()) for line in (workspace.root / "log").read_text().splitlines())
    )
    assert len(set(makers)) == workers
    assert len(set(firsts)) == len(firsts) > 25
    assert max(copies) <= parts.OFFERS_PER_HELPER * (workers - 1)


def test_a_damaged_copy_is_never_read(tmp_path, cut_at, monkeypatch):
    def damaging(*arguments):
        for path in workspace.root.glob("offers*/*/*.copy"):
            path.write_bytes(path.read_bytes().replace(b" a", b" b"))
        return readable(*arguments)

    cut_at(4000)
    readable = offers.Offers.readable
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(TEXTS))))
    monkeypatch.setattr(offers.Offers, "helpers", 1)
    monkeypatch.setattr(offers.Offers, "readable", damaging)
    with pytest.raises(CorpusError, match="does not hold what was just written there"):
        tokenize(workspace, BYTES)


def test_tasks_may_run_one_at_a_time_in_any_order(tmp_path, cut_at, monkeypatch):
    class Backwards:
        workers = 3

        def map(self, task, items, tick=silent):
            return SERIAL.map(task, items[::-1], tick)[::-1]

    cut_at(4000)
    monkeypatch.setattr(parts, "PATIENCE", 0.05)
    workspace = downloaded(tmp_path / "data", written(tmp_path / "a.jsonl", jsonl(TEXTS)))
    tokenize(workspace, BYTES, Backwards())
    assert stored_documents(workspace.root) == [[*text.encode(), 256] for text in TEXTS]

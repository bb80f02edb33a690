"""Judging in blocks and groups gives the verdicts of one plain pass, with all of it in memory."""

import random
from collections import defaultdict

import numpy as np
import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.settings import GIB, MIB, DedupSettings
from corpus_cli.core.shards import current_shards
from corpus_cli.core.tasks import SERIAL, silent
from corpus_cli.executors import Threads
from corpus_cli.stages.dedup import gather_evidence, groups, verdicts
from corpus_cli.stages.dedup.spills import read_spill
from tests.support import jsonl
from tests.test_spills import Meddler, Twice
from tests.twins import fetched, judge, signatures, tombstones, true_jaccard

pytestmark = pytest.mark.kernels
QUOTED = " ".join(f"quoted{n}" for n in range(13))


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(groups, "MIN_GROUP", 250)


def look_alikes(seed, count):
    """Lines of templates both common and rare, so that some chains fill, with copies of kept and removed lines."""
    rng = random.Random(seed)
    templates = [[f"w{rng.randrange(10**6)}" for _ in range(rng.randint(8, 50))] for _ in range(60)]
    texts = []
    for template in rng.choices(templates, [1 / n for n in range(1, 61)], k=count):
        words = list(template)
        for _ in range(rng.randint(1, 3)):
            words[rng.randrange(len(words))] = f"e{rng.randrange(1000)}"
        texts.append(rng.choice(texts) if texts and rng.random() < 0.15 else " ".join(words))
        if rng.random() < 0.03:
            texts[-1] = rng.choice([f"alone {len(texts)}", f"{texts[-1]} {QUOTED}"])
    return texts


def plain_verdicts(texts, settings):
    """For each document its state, its nearest keeper among those on its chains, and their similarity in millionths."""
    signed, limit = signatures(texts, size=settings.num_perm), round(settings.threshold * 10**6)
    chains, found = defaultdict(list), []

    def similarity(i, k):
        estimate = 10**6 * int(np.count_nonzero(signed[i] == signed[k])) // settings.num_perm
        return int(10**6 * true_jaccard(texts[i], texts[k])) if settings.exact and estimate >= limit else estimate

    for i, signature in enumerate(signed):
        own = [
            chains[lane, band.tobytes()]
            for lane, band in enumerate([signature, *signature.reshape(settings.bands, -1)])
        ]
        if QUOTED in texts[i]:
            found.append((2, 0, 0))
        elif own[0] and found[own[0][0]][0] == 1 and not settings.exact:
            found.append(found[own[0][0]])
        else:
            keepers = {k for chain in own for k in chain if found[k][0] == 0}
            best, keeper = max(((similarity(i, k), -k) for k in keepers), default=(0, 0))
            found.append((int(best >= limit), -keeper, best))
        for chain in own:
            if not chain or (found[i][0] == 0 and len(chain) < 16):
                chain.append(i)
    assert max(map(len, chains.values())) == 16
    return found


@pytest.mark.parametrize(
    ("seed", "choices"),
    list(
        enumerate([{}, {"exact": True}, {"num_perm": 200, "bands": 50, "threshold": 0.7}, {"num_perm": 20, "bands": 5}])
    ),
)
def test_any_memory_and_workers_give_the_plain_verdicts(tmp_path, seed, choices):
    texts = look_alikes(seed, 1500)
    (tmp_path / "test.jsonl").write_bytes(jsonl([QUOTED]))
    workspace = fetched(tmp_path, [texts[:700], texts[700:701], texts[701:]])
    settings = DedupSettings(memory=MIB, decontaminate=(str(tmp_path / "test.jsonl"),), **choices)
    expected, shards = plain_verdicts(texts, settings), current_shards(workspace.chain(), DedupManifest)
    with gather_evidence(workspace, shards, settings, SERIAL, silent) as (evidence, _):
        whole = groups.find_groups(evidence, GIB, SERIAL)
        for memory, executor in [(GIB, SERIAL), (MIB // 8, SERIAL), (MIB, Threads(4)), (MIB // 8, Twice(2))]:
            split = groups.find_groups(evidence, memory, executor)
            assert (sum(group.counts.any() for group in split) > 1) == (memory < GIB)
            for its_groups, nearest in [(split, True), (split, False), (whole, memory == MIB)]:
                path = verdicts.judge(evidence, its_groups, settings.threshold, memory, executor, silent, nearest)
                found = read_spill(path, np.uint32).reshape(-1, 4)[:, [0, 1, 3]].tolist()
                for got, wanted in zip(found, expected, strict=True):
                    assert tuple(got) == wanted if nearest or wanted[0] else got[0] == 0


def test_groups_leave_no_trace_in_the_manifest_and_progress_ends_at_its_total(tmp_path):
    shards, steps = [look_alikes(0, 600)], []
    one, many = fetched(tmp_path, shards, "one"), fetched(tmp_path, shards, "many")
    assert judge(one).manifest.sha256 == judge(many, Threads(4), steps.append).manifest.sha256
    assert tombstones(one) == tombstones(many) != {}
    assert [step.done for step in steps if getattr(step, "name", "") == "judge"][-1] == 600


@pytest.mark.parametrize(("executor", "steps_before"), [(SERIAL, []), (Threads(8), ["link", "group"])])
def test_progress_keeps_pace_where_few_documents_have_a_twin(tmp_path, executor, steps_before):
    texts = [f"line {n // 2 if n % 20 < 2 else -n} of {n // 2 if n % 20 < 2 else -n}" for n in range(2000)]
    steps = []
    judge(fetched(tmp_path, [texts]), executor, steps.append)
    steps = [step for step in steps if not isinstance(step, str)]
    assert list(dict.fromkeys(step.name for step in steps)) == ["sign", "match", *steps_before, "judge"]
    done = [step.done for step in steps if step.name == "judge"]
    assert done == sorted(done)
    assert done[-2:] == [2000, 2000]


@pytest.mark.parametrize("name", ["roots", "rows-0", "found-1", "*/sent-*"])
def test_damage_to_what_the_judges_pass_on_stops_them(tmp_path, name):
    workspace, harmed = fetched(tmp_path, [look_alikes(0, 1500)]), []

    def harm(_=None):
        for path in [] if harmed else workspace.scratch.glob(name):
            data = np.fromfile(path, np.uint8)
            data[0] ^= 1
            data.tofile(path)
            harmed.append(path)

    executor = Meddler(harm)
    executor.workers = 2
    with pytest.raises(CorpusError, match="is damaged") as error:
        judge(workspace, executor, harm if "sent" in name else silent, memory=MIB)
    assert any(str(path) in str(error.value) for path in harmed)

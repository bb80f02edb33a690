"""Schedules, remixes and exclusions on any number of ranks, against a plain reference."""

import json
import random
import warnings
from collections import Counter
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

from corpus_cli import TokenizeSettings, tokenize
from loader import Source, TokenLoader
from tests.chats import CHATML, conversations, of_messages
from tests.steering import EOS, IGNORE, LENGTHS, SPAN, Corpora, expected_row, places, tokens_at
from tests.support import prepare, prose, stored_documents

STEPS = 16
WEB = {"web": 1}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return Corpora(tmp_path_factory.mktemp("corpora"))


def at(changes, step):
    return changes[max(start for start in changes if start <= step)]


def listed(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


def random_job(rng, names):
    """What one launch of a training job declares."""

    def changes(choose):
        return {step: choose() for step in [0, *rng.sample(range(STEPS), rng.choice([0, 1, 3]))]}

    ranks, micro = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])
    return {
        "world_size": ranks,
        "micro_batch_size": rng.choice([None, micro, changes(lambda: rng.choice([1, micro]))]),
        "global_batch_size": changes(lambda: ranks * micro * rng.randint(1, 3)),
        "context_length": changes(lambda: rng.choice(LENGTHS)),
        "phases": changes(lambda: {name: rng.randint(0, 4) for name in names} | {rng.choice(names): 3}),
        "skip": [(start := rng.randrange(STEPS), start + rng.randint(1, 3))] * rng.randint(0, 1),
    }


@pytest.mark.parametrize("seed", range(40))
def test_a_run_steered_at_random_serves_every_token_once_and_in_order(corpora, seed):
    rng = random.Random(seed)
    packing, names = rng.choice(["concat", "best_fit"]), rng.sample(sorted(corpora.paths), rng.randint(1, 3))
    labels = {"shift_labels": rng.random() < 0.5, "mask_across_documents": rng.random() < 0.5}
    extras = dict.fromkeys(rng.sample(["position_ids", "document_ids", "cu_seqlens"], rng.randint(0, 3)), True)
    common = {"max_context_length": SPAN, "packing": packing, "steps": STEPS, **labels, **extras}
    documents = sorted({name for source, name in corpora.owners.values() if source in names})
    state, job, sizes, weights, served = None, None, [], [], []
    for stop in [*sorted(rng.choices(range(STEPS), k=3)), STEPS]:
        is_remix = not job or rng.random() < 0.7
        job = random_job(rng, names) if is_remix else job
        excluded = rng.sample(documents, rng.choice([0, 0, 1, 8]))
        ranks = [
            corpora.loader(job["phases"][0], rank=rank, exclude=excluded, **job, **common)
            for rank in range(job["world_size"])
        ]
        first = state["step"] if state else 0
        for loader in ranks if state else []:
            loader.load_state_dict(state, remix=is_remix)
        sizes[first:] = [(at(job["global_batch_size"], s), at(job["context_length"], s)) for s in range(first, STEPS)]
        weights[first:] = [at(job["phases"], step) for step in range(first, STEPS)]
        skipped = [step for gap in job["skip"] for step in range(*gap)]
        steps = [step for step in range(first, stop) if step not in skipped]
        loops = [iter(loader) for loader in ranks]
        for step in steps:
            assert {(one.step, one.global_batch_size, one.context_length) for one in ranks} == {(step, *sizes[step])}
            batches = [b for one, loop in zip(ranks, loops) for b in list(islice(loop, one.accumulation_steps))]
            served.append((step, excluded, batches))
        for loader, loop in zip(ranks, loops):  # The job dies inside a step, which must come again.
            list(islice(loop, rng.randrange(loader.accumulation_steps)))
            loop.close()
        [text] = {json.dumps(loader.state_dict()) for loader in ranks}
        state = json.loads(text)

    rows = places(sizes)
    phases = {-(-rows[step][0][0] // SPAN): weights[step] for step in range(STEPS)}
    spans = corpora.spans(phases, packing, -(-rows[-1][-1][1] // SPAN))
    for step, excluded, batches in served:
        expected = [expected_row(spans, place, sizes[step][1], excluded, **labels) for place in rows[step]]
        for batch in batches:
            own, expected = expected[: len(batch["labels"])], expected[len(batch["labels"]) :]
            wanted = {name: [row[name] for row in own] for name in own[0]}
            positions = [position for row in wanted["position_ids"] for position in row]
            wanted["cu_seqlens"] = [index for index, position in enumerate([*positions, 0]) if not position]
            assert batch.pop("max_seqlen", None) == (max(positions) + 1 if "cu_seqlens" in extras else None)
            assert listed([batch]) == [{name: wanted[name] for name in ("input_ids", "labels", *extras)}]
        assert not expected

    owners = Counter(tokens_at(spans, (start - start % SPAN, stop))[0].source for step in rows for start, stop in step)
    assert +Counter({name: found["rows"] for name, found in ranks[0].plan().items()}) == owners
    for step in steps[-2:]:
        stretches = ranks[0].provenance(step)
        assert [
            (s["row"], s["start"] + i, s["document"], s["source"]) for s in stretches for i in range(s["tokens"])
        ] == [
            (row, index, token.document, token.source)
            for row, place in enumerate(rows[step])
            for index, token in enumerate(tokens_at(spans, place))
            if token.document
        ]

    # A streamed source is searched only where this loader has been.
    known = range(steps[0], steps[-1] + 1) if steps else range(0)
    for document in rng.sample(documents, 4):
        asked = known if document.startswith("raw") else range(STEPS)
        held = [s for s in asked if any(t.document == document for p in rows[s] for t in tokens_at(spans, p))]
        assert ranks[0].steps_of(document, asked) == held


@pytest.mark.parametrize("split", ["train", "validation"])
def test_one_pass_holds_every_stored_token_once_whatever_the_schedule(tmp_path, split):
    data = prepare(tmp_path, [prose(0, 30, (3, 20))], validation_fraction=0.4)
    stored = Counter(token for document in stored_documents(data, split) for token in document)
    sizes = {"context_length": {0: 4, 5: 24, 9: 6, 12: 8}, "global_batch_size": {0: 5, 7: 3, 13: 1}}
    source = Source(data, max_epochs=1)
    loader = TokenLoader(source, **sizes, max_context_length=24, packing="best_fit", split=split, shift_labels=False)
    batches = listed(loader)
    assert Counter(label for batch in batches for row in batch["labels"] for label in row if label != IGNORE) == stored
    assert len(loader) == len(batches)
    if split == "train":
        plan = loader.plan()["data"]
        assert (plan["tokens"], plan["passes"], plan["capped_at"]) == (stored.total(), 1, len(batches) - 1)


@pytest.mark.parametrize("policy", ["stop", "redistribute"])
def test_the_end_of_a_streamed_source_is_met_alike_with_a_resume_at_every_step(corpora, policy):
    sources = {
        "raw": Source(corpora.paths["raw"], 3, on_exhausted=policy),
        "web": Source(corpora.paths["web"], on_exhausted="redistribute"),
    }
    common = {"max_context_length": 24, "packing": "best_fit", "shift_labels": False, **corpora.options}
    sizes, state, batches = ({0: 8, 4: 24, 7: 12}, {0: 5, 20: 1}), None, []
    while True:
        loader = TokenLoader(sources, *sizes, **common)
        if state:
            loader.load_state_dict(state)
        if not (batch := listed(islice(loader, 1))):
            break
        batches, state = batches + batch, loader.state_dict()
    assert batches == listed(TokenLoader(sources, *sizes, **common))
    if policy == "redistribute":
        texts = [text for name, text in corpora.texts.items() if not name.startswith("code")]
        served = Counter(label for batch in batches for row in batch["labels"] for label in row if label != IGNORE)
        assert served == Counter(token for text in texts for token in [*text.encode(), EOS])


def test_the_batch_size_only_cuts_the_same_rows_into_steps(corpora):
    capped = {"web": corpora.paths["web"], "code": Source(corpora.paths["code"], 3, on_exhausted="redistribute")}
    first, second = TokenLoader(capped, 8, {0: 2, 5: 7}, steps=20), TokenLoader(capped, 8, 5, steps=30)
    rows = [row for batch in listed(first) for row in batch["input_ids"]]
    second.load_state_dict(first.state_dict(), remix=True)
    rows += [row for batch in listed(second) for row in batch["input_ids"]]
    assert [rows] == [batch["input_ids"] for batch in listed(TokenLoader(capped, 8, 165, steps=1))]


def test_rows_cut_from_conversations_keep_their_masks(tmp_path):
    tokenize(workspace := of_messages(tmp_path, conversations(0, 5)), TokenizeSettings("bytes", chat_template=CHATML))
    whole, cut = (
        next(iter(TokenLoader(workspace.root, length, 960 // length, max_context_length=96)))["labels"].flatten()
        for length in (96, 12)
    )
    assert whole.tolist() == cut.tolist() and 0 < (cut == IGNORE).sum() < 960


def test_a_limit_that_equals_the_context_changes_neither_the_batches_nor_the_state(corpora):
    plain, limited = (
        corpora.loader(WEB, 8, 4, steps=9),
        corpora.loader(WEB, {0: 8}, {0: 4, 5: 4}, steps=9, max_context_length=8),
    )
    assert (listed(plain), plain.state_dict()) == (listed(limited), limited.state_dict())


@pytest.mark.parametrize("device", [None, "cpu"])
def test_len_seek_skip_and_the_sizes_follow_the_schedules(corpora, device):
    schedules = {"context_length": {0: 6, 8: 24}, "global_batch_size": {0: 4, 3: 12}, "micro_batch_size": {0: 2, 8: 1}}
    loader = corpora.loader(
        WEB, **schedules, max_context_length=24, rank=1, world_size=2, steps=10, skip=[(2, 5)], device=device
    )
    steps = {step: listed(batches) for step, batches in loader.by_step()}
    assert {step: len(batches) for step, batches in steps.items()} == {0: 1, 1: 1, 5: 3, 6: 3, 7: 3, 8: 6, 9: 6}
    assert len(loader) == 23
    for step, sizes in {9: (24, 12, 1, 6), 1: (6, 4, 2, 1), 7: (6, 12, 2, 3)}.items():
        loader.seek(step)
        assert (
            loader.context_length,
            loader.global_batch_size,
            loader.micro_batch_size,
            loader.accumulation_steps,
        ) == sizes
        assert listed(loader) == [batch for later in steps if later >= step for batch in steps[later]]


def test_a_longer_context_that_finds_a_span_begun_serves_its_rest_padded(corpora):
    [[span]] = (batch["input_ids"] for batch in listed(corpora.loader(WEB, 24, 1, steps=1)))
    first, second = listed(corpora.loader(WEB, {0: 4, 1: 24}, 1, max_context_length=24, steps=2))
    assert (first["input_ids"], second["input_ids"]) == ([span[:4]], [span[4:] + [EOS] * 4])
    assert second["labels"][0][20:] == [IGNORE] * 4 and IGNORE not in second["labels"][0][:20]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 6), r"at step 3 has changed \(global_batch_size was 4, and is 6\)"),
        ((8, {0: 4, 50: 6}), "global batch size at step 50 has changed"),
        ((24, 4), r"context_length was 8, and is 24"),
    ],
)
def test_other_sizes_must_be_asked_for_and_the_state_then_remembers_the_earlier_ones(corpora, sizes, message):
    first = corpora.loader(WEB, 8, 4, max_context_length=24)
    second, third = (corpora.loader(WEB, *sizes, max_context_length=24, steps=9) for _ in range(2))
    batches, before = listed(islice(first, 3)), second.state_dict()
    with pytest.raises(ValueError, match=f"{message}.* remix=True"):
        second.load_state_dict(first.state_dict())
    assert second.state_dict() == before
    second.load_state_dict(first.state_dict(), remix=True)
    batches += listed(second)
    third.load_state_dict(second.state_dict())
    third.seek(0)
    assert listed(third) == batches


def test_a_run_without_a_limit_can_shorten_its_context_but_not_lengthen_it(corpora):
    first = corpora.loader(WEB, 8, 2, order_version=1)
    first.seek(3)
    with pytest.raises(ValueError, match="give max_context_length=8"):
        corpora.loader(WEB, 8, 2, max_context_length=24).load_state_dict(first.state_dict(), remix=True)
    second = corpora.loader(WEB, 4, 4, max_context_length=8)
    second.load_state_dict(first.state_dict(), remix=True)
    assert next(iter(second))["labels"].flatten().tolist() == next(iter(first))["labels"].flatten().tolist()
    assert (first.state_dict()["version"], second.state_dict()["version"]) == (1, 3)


def test_more_ranks_need_not_divide_the_batches_before_a_remix(corpora):
    first, second = corpora.loader(WEB, 8, 2), corpora.loader(WEB, 8, 8, rank=0, world_size=4, steps=5, device="cpu")
    first.seek(3)
    second.load_state_dict(first.state_dict(), remix=True)
    assert (len(second), len(list(second))) == (5, 2)
    second.seek(1)
    with pytest.raises(ValueError, match="world_size 4 must divide global_batch_size 2 at step 1"):
        next(iter(second))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_without_a_schedule_loads_into_a_loader_with_one(corpora, tmp_path):
    first, second = corpora.loader(WEB, 8, 2), corpora.loader(WEB, 8, {0: 2, 5: 4})
    first.seek(3)
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": (state := second.state_dict())}, checkpoint_id=tmp_path)
    second.load_state_dict(state, remix=True)
    assert [len(batch["labels"]) for batch in islice(second, 4)] == [2, 2, 4, 4]


def test_a_source_cannot_be_dropped_in_the_middle_of_its_span(corpora):
    first = corpora.loader({"web": 1, "code": 0}, 8, 1, max_context_length=24)
    first.seek(1)
    with pytest.raises(ValueError, match=r"middle of a span of 'web'.* weight=0"):
        corpora.loader({"code": 1}, 8, 1, max_context_length=24).load_state_dict(first.state_dict(), remix=True)
    second = corpora.loader({"web": 0, "code": 1}, 8, 1, max_context_length=24)
    second.load_state_dict(first.state_dict(), remix=True)
    assert [second.provenance(step)[0]["source"] for step in (1, 2, 3)] == ["web", "web", "code"]


def test_a_remix_that_restarts_a_source_says_so(corpora, tmp_path):
    shards = [prose(seed, 5) for seed in range(2)]
    old, edited = prepare(tmp_path / "old", shards), prepare(tmp_path / "new", [shards[0], shards[1][1:]])
    first = TokenLoader({"web": old}, 8, 2)
    first.seek(30)
    with pytest.raises(ValueError, match=r"data of source 'web' has changed .* exclude="):
        TokenLoader({"web": edited}, 8, 2).load_state_dict(first.state_dict(), remix=True)
    for kept in ({}, {"web": Source(old, 0)}, {"web": old}):
        with pytest.warns(UserWarning, match=r"'web2' .* first row at step 30.* 'web' restarts.* exclude="):
            TokenLoader(kept | {"web2": edited}, 8, 2).load_state_dict(first.state_dict(), remix=True)
    with warnings.catch_warnings(action="error"):
        TokenLoader({"web": old, "code": corpora.paths["code"]}, 8, 2).load_state_dict(first.state_dict(), remix=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"global_batch_size": {5: 4}}, "needs a size at step 0"),
        ({"global_batch_size": {}}, "needs a size at step 0"),
        ({"global_batch_size": {"1k": 4}}, "a step in global_batch_size must be a whole number"),
        ({"global_batch_size": {0: 4, 9: 0}}, "global_batch_size at step 9 must be a whole number"),
        ({"global_batch_size": {0: 4, 9: 5}, "rank": 0, "world_size": 2}, "divide global_batch_size 5 at step 9"),
        ({"global_batch_size": {0: 4, 9: 6}, "micro_batch_size": 4}, "micro_batch_size 4 must divide .* at step 9"),
        ({"context_length": {0: 8, 9: 16}}, "give max_context_length=16"),
        ({"context_length": {0: 8, 9: 16}, "max_context_length": 24}, "16 must divide max_context_length 24"),
        ({"max_context_length": 4}, "8 must divide max_context_length 4"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused_at_once(corpora, arguments, message):
    with pytest.raises(ValueError, match=message):
        corpora.loader(WEB, **{"context_length": 8, "global_batch_size": 4} | arguments)


@pytest.mark.parametrize("changes", ["[]", "[[1,4,8]]", "[[0,0,8]]", "[[0,4,5]]", "[[0,4,8],[0,2,8]]"])
def test_a_state_with_a_damaged_schedule_is_refused(corpora, changes):
    loader = corpora.loader(WEB, 8, 4, max_context_length=24)
    state = loader.state_dict()
    with pytest.raises(ValueError, match="not a TokenLoader state"):
        loader.load_state_dict(state | {"plans": state["plans"].replace("[[0,4,8]]", changes)})

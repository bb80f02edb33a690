"""From a step to its text, and from a document to its steps."""

import re
from collections import defaultdict
from itertools import islice

import numpy as np
import pytest
import torch

from loader import CorpusError, Source, TokenLoader
from loader.permutation import permute
from tests.steering import Corpora
from tests.support import prepare, prose

SIZES = {"context_length": {0: 4, 7: 24, 20: 8}, "global_batch_size": {0: 5, 12: 2}, "max_context_length": 24}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return Corpora(tmp_path_factory.mktemp("corpora"))


def scanned(loader, steps):
    """Each document's steps, from the provenance of every step."""
    found = defaultdict(list)
    for step in steps:
        for document in {stretch["document"] for stretch in loader.provenance(step)}:
            found[document].append(step)
    return found


@pytest.mark.parametrize("size", [1, 2, 17, 1000, 10**12 + 1])
def test_the_inverse_shuffle_undoes_the_shuffle(size):
    rng = np.random.default_rng(size)
    indices, keys = rng.integers(size, size=500), rng.integers(2**64, size=500, dtype=np.uint64)
    assert np.array_equal(permute(permute(indices, size, keys), size, keys, inverse=True), indices)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_steps_of_finds_what_a_scan_finds_across_phases_caps_and_passes(corpora, packing):
    code = Source(corpora.paths["code"], 2, on_exhausted="redistribute")
    sources = {"web": corpora.paths["web"], "again": Source(corpora.paths["web"], 0.3), "code": code}
    loader = TokenLoader(sources, **SIZES, packing=packing, phases={9: {"web": 0}, 15: {"web": 3}}, steps=120)
    found = scanned(loader, range(120))
    for document in (name for name in corpora.texts if not name.startswith("raw")):
        assert loader.steps_of(document) == found[document]
        assert loader.steps_of(document, range(30, 70)) == [step for step in found[document] if 30 <= step < 70]
    name = "web-1.jsonl:2"
    own = [s for s in range(120) if ("again", name) in {(x["source"], x["document"]) for x in loader.provenance(s)}]
    assert loader.steps_of(name, source="again") == own != found[name]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_steps_of_follows_a_selection(corpora, packing):
    loader = TokenLoader(Source(corpora.paths["web"], where="bytes > 30"), **SIZES, packing=packing, steps=80)
    found, names = scanned(loader, range(80)), [name for name in corpora.texts if name.startswith("web")]
    assert 0 < len(found) < len(names) and all(loader.steps_of(name) == found[name] for name in names)


def test_steps_of_looks_far_ahead_without_reading_the_steps_before(corpora):
    loader, far = corpora.loader({"web": 3, "code": 1}, **SIZES), range(10**15, 10**15 + 100)
    assert loader.steps_of("web-0.jsonl:1", far) == scanned(loader, far)["web-0.jsonl:1"] != []
    with pytest.raises(ValueError, match="too many to list; ask for fewer steps"):
        loader.steps_of("web-0.jsonl:1", 10**15)


def test_steps_of_knows_the_validation_split_and_that_a_document_is_in_the_other(tmp_path):
    data = prepare(tmp_path, [prose(0, 12, (3, 12))], validation_fraction=0.5)
    loader = TokenLoader({"a": data, "b": data}, 8, 3, max_context_length=16, split="validation")
    found = scanned(loader, range(len(loader)))
    assert 0 < len(found) < 12
    assert all(loader.steps_of(name) == found[name] for name in (f"part-000.jsonl:{n}" for n in range(1, 13)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("web-0.jsonl:1",), r"no end; call steps_of\(document, steps="),
        (("web-0.jsonl:5", 9), "has no such record"),
        (("wed-0.jsonl:1", 9), "no shard"),
        (("web-0.jsonl:1", -1), "steps must be a whole number"),
        (("web-0.jsonl:1", range(0, 9, 2)), "steps must be a number, or a range"),
    ],
)
def test_steps_of_refuses_what_it_cannot_answer(corpora, arguments, message):
    with pytest.raises(ValueError, match=message):
        corpora.loader({"web": 1}, 8, 2).steps_of(*arguments)


def test_a_streamed_source_is_searched_where_the_loader_has_been_and_the_loop_goes_on(corpora):
    whole, first, resumed = (corpora.loader({"raw": 1, "web": 1}, 8, 4, steps=100) for _ in range(3))
    batches, name = [batch["input_ids"] for batch in whole], "raw-2.jsonl:3"
    found = scanned(whole, range(100))
    assert whole.steps_of(name) == found[name]
    assert first.steps_of("web-0.jsonl:1") == found["web-0.jsonl:1"]
    with pytest.raises(ValueError, match=r"'raw' is streamed.* ask after those steps are served"):
        first.steps_of(name)
    list(islice(first, 50))
    resumed.load_state_dict(first.state_dict())
    list(islice(loop := iter(resumed), 45))
    with pytest.raises(ValueError, match="ask within") as refusal:
        resumed.steps_of(name)
    known = range(*map(int, re.search(r"range\((\d+), (\d+)\)", str(refusal.value)).groups()))
    assert 0 < known.start <= 50 and known.stop >= 95
    assert resumed.steps_of(name, known) == [step for step in found[name] if step in known] != []
    assert torch.equal(torch.stack([batch["input_ids"] for batch in loop]), torch.stack(batches[95:]))


def test_the_unseen_end_of_a_streamed_source_leaves_the_steps_of_the_others_unknown(corpora):
    sources = {"web": corpora.paths["web"], "raw": Source(corpora.paths["raw"], on_exhausted="redistribute")}
    loader = TokenLoader(sources, 8, 4, steps=80, **corpora.options)
    with pytest.raises(ValueError, match="'raw' is streamed"):
        loader.steps_of("web-0.jsonl:1")
    list(loader)
    assert loader.steps_of("web-0.jsonl:1") == scanned(loader, range(80))["web-0.jsonl:1"]


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_provenance_gives_the_text_at_its_offset_but_none_that_is_excluded(corpora, packing):
    excluded = ["raw-0.jsonl:2", "web-1.jsonl:1"]
    loader = corpora.loader({"web": 1, "raw": 1}, **SIZES, packing=packing, steps=60, exclude=excluded)
    batches, blanked = list(loader), set()
    for step, batch in enumerate(batches):
        for stretch in loader.provenance(step, text=True):
            text = corpora.texts[stretch["document"]][stretch["offset"] :][: stretch["tokens"]]
            served = loader.decode(batch["input_ids"][stretch["row"], stretch["start"] :][: stretch["tokens"]])
            blanked |= {stretch["document"]} if stretch.get("excluded") else set()
            assert stretch["text"] == served.replace("<eos>", "") == ("" if stretch["document"] in excluded else text)
    assert sorted(blanked) == excluded and "text" not in loader.provenance(0)[0]


@pytest.mark.tokenizers
@pytest.mark.parametrize("is_streamed", [False, True])
def test_ids_are_decoded_with_the_tokenizer_that_made_them(tmp_path, gpt2, is_streamed):
    text, mark = "Naïve café: 明天, isn't it ?", "<|endoftext|>"
    data = prepare(tmp_path, [[text]], tokenizer=gpt2, bos_token=mark)
    raw = {"tokenizer": gpt2, "bos_token": mark, "cache_dir": tmp_path / "cache"} if is_streamed else {}
    loader = TokenLoader(tmp_path / "source" if is_streamed else data, 32, 1, packing="best_fit", steps=1, **raw)
    [batch] = loader
    assert loader.decode(batch["labels"]) == [loader.decode(batch["labels"][0].tolist())] == [text + mark]
    assert [(stretch["offset"], stretch["text"]) for stretch in loader.provenance(0, text=True)] == [(0, text)]
    if not is_streamed:
        next(data.glob("tokens/tokenizer-*.json")).unlink()
        with pytest.raises(CorpusError, match="lacks its copy of the tokenizer"):
            TokenLoader(data, 4, 1, cache_dir=tmp_path / "cache").decode([1])


def test_decode_takes_ids_in_any_container_and_refuses_other_things(corpora):
    decode = corpora.loader({"web": 1}, 8, 2).decode
    assert decode([*"é".encode(), 256, -100, 195]) == "é<eos>\ufffd"
    assert (decode(np.uint16([[104], [105]])), decode(torch.tensor(104)), decode([])) == (["h", "i"], "h", "")
    assert decode([torch.tensor([104, 105]), [33]]) == ["hi", "!"]
    for ids, message in {(1, 258): "no id 258", (-1,): "no id -1", (0.5,): "whole numbers", "hi": "whole"}.items():
        with pytest.raises(ValueError, match=message):
            decode(ids)

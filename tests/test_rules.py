"""The measures and edits of the text rules, against plain twins and against what datatrove says."""

import hashlib
import operator
import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from corpus_cli.core.text.records import Utf8
from corpus_cli.stages.filter.rules import measure as measuring_module
from corpus_cli.stages.filter.rules.characters import LINE_BREAKS, MARKS, QUOTES, SPACES, character_classes
from corpus_cli.stages.filter.rules.measure import cuts, measure
from corpus_cli.stages.filter.rules.phrase_kernels import PHRASES
from corpus_cli.stages.filter.rules.split_kernels import UNITS, WHOLE_WORDS
from corpus_cli.stages.filter.rules.table import LINE_RULES, RULES, VERSION, choose
from corpus_cli.stages.filter.rules.word_kernels import MAX_RUN
from tests import rule_twins as twins

pytestmark = pytest.mark.kernels

FINEWEB = choose(["fineweb"]).measuring
PIECES = [
    *(["the", "of", "with", "a", "I", "US", "Word", "twelveletter", "x" * 31, "y" * 41, "n", "t", "s", "re", "ll"] * 3),
    *("naïve", "ÉTÉ", "слово", "語", "𝒜", "😀", "©", "€", "٣", "²", "•", "\u0301", "\0", "\x7f", "１", "7", "2026"),
    *("...", "..", "…", "--", "n't", "’ve", "://", "www.", ".com", ":80", "[12]", "[]", "[edit]", "[citation needed]"),
    *(".,.,.-'/@+*^=~%$|–—" * 2),
]
RARE_PIECES = [*PHRASES, *map(str.upper, PHRASES), "java", "script", *WHOLE_WORDS, *UNITS, *MARKS, *QUOTES, *SPACES]


def batch(texts):
    encoded = [text.encode() for text in texts]
    return Utf8(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([len(each) for each in encoded], dtype=np.int64))


def measured(texts, measuring=FINEWEB):
    """Each document's measures and edited text."""
    columns, edited, changed = measure(batch(texts), measuring)
    assert tuple(columns) == measuring.columns
    assert {column.dtype for column in columns.values()} <= {np.dtype(np.int64), np.dtype(np.float64)}
    after = [edited.text[start:end].tobytes().decode() for start, end in pairwise([0, *edited.ends])]
    assert changed.tolist() == [new != old for new, old in zip(after, texts, strict=True)]
    return [({name: column[i].item() for name, column in columns.items()}, text) for i, text in enumerate(after)]


def assert_twins_agree(texts, measuring=FINEWEB):
    for text, found in zip(texts, measured(texts, measuring), strict=True):
        assert (*found, cuts(text, measuring)) == twins.measure(text, measuring), text


def messy_text(rng):
    """Odd runs and lines, some of them repeated."""
    pieces = rng.sample(PIECES, rng.randint(2, 30)) + rng.sample(RARE_PIECES, rng.randint(0, 6))
    runs = ["".join(rng.choices(pieces, k=rng.choice((1, 1, 2, 3, 6)))) for _ in range(rng.randint(1, 20))]
    lines = [" ".join(rng.choices(runs, k=rng.randint(0, 14))) for _ in range(rng.randint(1, 8))]
    breaks = ["\n", "\n", "\n\n", ".\n", "\r\n", " \n\n\n", rng.choice(LINE_BREAKS)]
    text = "".join(rng.choice(lines) + rng.choice(breaks) for _ in range(rng.randint(0, 12)))
    return text[: len(text) - rng.randint(0, 3)]


@pytest.mark.parametrize("seed", range(12))
def test_measures_edits_and_cuts_equal_the_twins(seed):
    rng = random.Random(seed)
    sets = [["fineweb"], ["gopher", "c4"], ["c4"]][seed % 3]
    overrides = {name: rng.choice((None, 1)) for name in rng.sample(list(LINE_RULES), seed % 4)}
    overrides |= {"too_long_word": rng.randint(5, 60), "too_few_words": rng.randint(1, 5)} if seed > 7 else {}
    stop_words = ("naïve", "語", "n't", "a", "7", "the-of") if seed % 6 == 1 else None
    assert_twins_agree([messy_text(rng) for _ in range(60)], choose(sets, overrides, stop_words).measuring)


def test_every_odd_run_splits_as_in_the_twin():
    rng = random.Random(0)
    runs = ["".join(rng.choices(PIECES + RARE_PIECES[-200:] * (i % 2), k=rng.randint(1, 7))) for i in range(4000)]
    texts, gopher = [run + rng.choice(("", " a b", "\na")) for run in runs], choose(["gopher"]).measuring
    for text, (found, edited) in zip(texts, measured(texts, gopher)):
        assert (found, edited) == (twins.gopher(text, gopher.stop_words), text)


def test_repeated_ngrams_equal_the_twins_on_few_different_words():
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["a", "bb", "ccc"][: i % 3 + 1], k=rng.randint(0, 300))) for i in range(90)]
    assert_twins_agree(texts)


def test_every_phrase_is_found_at_every_place_and_across_a_citation():
    spellings = [each for phrase in PHRASES for each in (phrase.title(), f"{phrase[:4]}[1]{phrase[4:]}", phrase[:-1])]
    assert_twins_agree([f"a b {'c' * i}{spelling}{'d' * (i // 8)}" for spelling in spellings for i in range(16)])


def test_empty_documents_and_very_long_runs_are_measured():
    runs = [piece * size for piece in ("a", "é.", "(", "語") for size in (1000, 1001, MAX_RUN, MAX_RUN + 1)]
    assert_twins_agree(["", " ", "\n", "a", "", *(f"a b {run} c." for run in runs), "\r", "\n", "..", ".", ""])
    assert measured([]) == []
    assert measured(["a b"], choose([]).measuring) == [({}, "a b")]


@pytest.mark.parametrize(
    "spaced",
    [
        "“|Well|,|” she said|, “|it|’s John|'s|.|”",
        "Do|n't (|e.g.|, Dr. Lee of the U.S.|) pay $|3.50 or 5|%|!|?",
        "A well|-|known 10|-|20 ratio|, A|/|B and/or COVID-19|...|fine|.|Next",
        "See https://example.org/a-b?c=d|, or me@my-host.com|.",
        "It is 5|km away 😀|😀 — 語|。",
    ],
)
def test_words_are_those_of_spacy(spaced):
    text = spaced.replace("|", "")
    assert twins.words_of(text) == spaced.replace("|", " ").split()
    assert_twins_agree([text])


def words(seed, count, size=6):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("bcdfghjklmnpqrstvwxz", k=size)) for _ in range(count))


def page(line, count=10):
    """Lines from a template, in which {} and <> each stand for four words that stand nowhere else."""
    return "\n".join(line.replace("{}", words(i, 4)).replace("<>", words(i + 1000, 4)) for i in range(count))


GOOD = page("The {} of <>.") + " Do that."
LONG = words(99, 30)
# datatrove 0.10.1 gives each text its key as the reason.
EXAMPLES = {
    None: GOOD,
    "empty": "",
    "dup_para_frac": f"{GOOD}\n\nMore\n\nMore",
    "dup_para_char_frac": f"{GOOD}\n\n{LONG * 2}\n\nA\n\n{LONG * 2}",
    "dup_line_frac": GOOD + "\nMore" * 6,
    "dup_line_char_frac": GOOD + f"\n{LONG * 2}" * 2,
    "top_2_gram": page("{} winter holidays"),
    "top_3_gram": page("{} four five nine <>"),
    "top_4_gram": page("{} one two six ten <>"),
    **{
        f"duplicated_{n}_n_grams": " ".join(f"{words(98, n)} {words(i, between)}" for i in range(10))
        for n, between in zip(range(5, 11), (20, 24, 29, 40, 51, 60))
    },
    "gopher_short_doc": words(0, 49),
    "gopher_long_doc": words(0, 100_001),
    "gopher_below_avg_threshold": words(0, 60, 2),
    "gopher_above_avg_threshold": words(0, 60, 11),
    "gopher_too_many_hashes": page("{} # <> #"),
    "gopher_too_many_ellipsis": page("... {} … <>"),
    "gopher_too_many_bullets": page("• {} <>"),
    "gopher_too_many_end_ellipsis": page("{} and <> more...", 30),
    "gopher_below_alpha_threshold": page("1 {} 2 <> 3"),
    "gopher_enough_stop_words": page("the {} the <>."),
    "lorem_ipsum": GOOD + "\nLorem Ipsum dolor.",
    "curly_bracket": GOOD + "\nif (a) {",
    "too_few_sentences": GOOD.replace(".\n", " ", 7),
    "line_punct_ratio": GOOD.replace(".", ""),
    "short_line_ratio": GOOD + "".join(f"\n{words(i + 20, 3)}" for i in range(21)),
    "char_dup_ratio": GOOD + "\nRead more here" * 2,
    "list_ratio": "the end of\n" + "\n".join(words(i, 3, 10 - i % 2 * 3) + "." * (i % 8 == 1) for i in range(30)),
}


def test_each_rule_removes_what_datatrove_removes_for_that_reason():
    fires = {">": operator.gt, "<": operator.lt}
    reasons = [
        next((rule.name for rule in RULES if fires[rule.drops](found[rule.column], rule.limit)), None)
        for found, _ in measured(list(EXAMPLES.values()))
    ]
    assert reasons == list(EXAMPLES)
    assert {rule.name for rule in RULES} - set(reasons) == {"fineweb_empty"}  # too_few_sentences comes first.


def test_cuts_name_each_piece_and_its_rule():
    text = "Home\n\n  A fact.[1] Another[edit] one.\r\nEnable JavaScript[2] now.\nNo stop here\nOur Privacy Policy."
    [(_, edited)] = measured([text], choose(["c4"]).measuring)
    assert edited == "A fact. Another one."
    assert cuts(text, choose(["c4"]).measuring) == [
        ("Home", "no_terminal_punc"),
        ("[1]", "citation"),
        ("[edit]", "citation"),
        ("Enable JavaScript[2] now.", "javascript"),
        ("No stop here", "no_terminal_punc"),
        ("Our Privacy Policy.", "policy"),
    ]


def test_results_depend_on_neither_the_batch_nor_the_salt(monkeypatch):
    rng = random.Random(0)
    texts = [messy_text(rng) for _ in range(100)]
    together = measured(texts)
    monkeypatch.setattr(measuring_module, "_SALT", 1)
    assert [measured([text])[0] for text in texts] == together


def test_the_measures_are_those_of_this_version():
    """Stored measures are reused, so whatever changes these digests must raise VERSION."""
    rng = random.Random(0)
    results = repr(measured([messy_text(rng) for _ in range(200)])).encode()
    digests = [hashlib.sha256(data).hexdigest()[:16] for data in (results, character_classes().astype("<u4").tobytes())]
    assert (VERSION, *digests) == (1, "6ddd5f12e138f249", "c8f842b5783116b2")


def test_a_huge_document_is_searched_for_repeats_in_bounded_tables(monkeypatch):
    monkeypatch.setattr(measuring_module, "MAX_REMEMBERED", 1024)
    lines = [f"a{i} b{i}" for i in range(100_000)]
    text = "\n".join(lines + lines)
    measured(["Loading the kernels is not counted."])
    texts = batch([text])
    tracemalloc.start()
    columns = measure(texts, FINEWEB).columns
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(text)
    assert columns["content_words"] == 400_000
    assert columns["dup_line_frac"] == 1024 / 200_000
    [(found, _)] = measured(["ab cd ef gh " * 10_000])
    assert found["top_2_gram_frac"] == pytest.approx(5 / 12)


def test_ends_outside_the_text_are_refused():
    for ends in ([9], [2, 1]):
        with pytest.raises(ValueError, match="must rise"):
            measure(Utf8(np.zeros(4, np.uint8), np.array(ends)), FINEWEB)

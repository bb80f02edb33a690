import random
import unicodedata
from itertools import pairwise

import pytest
from datasketch import MinHash

from corpus_cli.stages.dedup.shingles import jaccard, shingles_of, words_of
from tests.support import prose
from tests.twins import runs, signatures, true_jaccard, words

pytestmark = pytest.mark.kernels
ALPHABET = "abcXYZ019 \n\t\0_-'.é\u0301ÉßİΣσςЖж٣²漢字。かなカーไทยक्षि한𠀀𐐀𐐨🙂\u00a0\u200d\ufffd"
EDGES = ["a", "a b", "漢", "a漢b漢", "漢漢漢", "!", "!?", "🙂", "ΟΔΟΣ οδος", "x" * 5000, "a " * 3000, "it's 3.14"]


def soup(seed):
    rng = random.Random(seed)
    return EDGES + ["".join(rng.choices(ALPHABET, k=rng.randint(1, 80))) for _ in range(400)]


def hashed_words(texts):
    return words_of([text.encode() for text in texts])


def assert_one_hash_for_each(plain, hashed):
    """Equal things have equal hashes, and different things different ones."""
    assert list(map(len, plain)) == list(map(len, hashed))
    pairs = {pair for things, hashes in zip(plain, hashed) for pair in zip(things, hashes.tolist())}
    assert len(pairs) == len({thing for thing, _ in pairs}) == len({value for _, value in pairs})


@pytest.mark.parametrize("seed", range(3))
def test_words_are_those_of_the_regular_expression(seed):
    texts = soup(seed)
    assert_one_hash_for_each([words(text) or [text] for text in texts], hashed_words(texts).split())


@pytest.mark.parametrize("seed", range(3))
def test_with_symbols_each_operator_and_mark_is_a_word(seed):
    texts = [*soup(seed), "a+=b", "a-=b", "((((", "\0", "\0\0"]
    hashed = words_of([text.encode() for text in texts], keep_symbols=True)
    assert_one_hash_for_each([words(text, keep_symbols=True) or [text] for text in texts], hashed.split())


def test_every_character_joins_splits_or_stands_alone_as_unicode_says():
    old = [c for c in map(chr, range(0x110000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]
    texts = [f"a{c}b" for c in old if not "\u3500" < c < "\u9f00" and not "\U00020100" < c < "\U0002a600"]
    assert_one_hash_for_each(list(map(words, texts)), hashed_words(texts).split())


def test_reordered_letters_make_different_words():
    rng = random.Random(0)
    distinct = list({"".join(rng.choices("ab", k=rng.randint(1, 24))) for _ in range(30_000)})
    assert len(set(hashed_words(distinct).values.tolist())) == len(distinct)


@pytest.mark.parametrize("width", [1, 2, 5, 13, 64])
def test_shingles_are_the_runs_of_words_and_a_shorter_document_is_one(width):
    texts = soup(width) + prose(width, 20, (1, 100))
    assert_one_hash_for_each([runs(text, width) for text in texts], shingles_of(hashed_words(texts), width).split())


@pytest.mark.parametrize("size", [1, 7, 128, 256])
def test_signatures_equal_datasketch_bit_for_bit(size):
    lengths = [*range(1, 23), 131, 132, 133, 170, 4099, 4100, 4101, 8400]  # Around 1, 8, 128 and 4,096 shingles.
    texts = EDGES + [prose(length, 1, (length, length))[0] for length in lengths]
    for shingles, signature in zip(shingles_of(hashed_words(texts), 5).split(), signatures(texts, 5, size)):
        # A hash gives its upper half, and a lone one its lower half too.
        values = [value >> 32 for value in shingles.tolist()] + [int(shingles[0]) & 0xFFFFFFFF] * (len(shingles) == 1)
        expected = MinHash(size, hashfunc=int, scheme="affine32")
        expected.update_batch(values)
        assert signature.tolist() == expected.hashvalues.tolist()


def test_a_signature_does_not_depend_on_the_batch():
    texts = soup(7)
    assert signatures(texts).tolist() == [signatures([text])[0].tolist() for text in texts]


def test_signatures_are_part_of_the_stored_format():
    assert signatures(["The quick brown fox, 漢字 and Ωμέγα 42."], 5, 4).tolist() == [
        [404874055, 1774971377, 848730182, 1904620264]
    ]


@pytest.mark.parametrize(("step", "width"), [(1 << 18, 2), (7, 1), (7, 2), (16, 13)])
def test_jaccard_is_that_of_the_sets_of_runs(monkeypatch, step, width):
    monkeypatch.setattr("corpus_cli.stages.dedup.shingles.STEP", step)
    texts = [text[:300] for text in soup(8)[:40]]
    for first, second in pairwise(texts):
        assert jaccard(first, first + second, width) == float(true_jaccard(first, first + second, width))

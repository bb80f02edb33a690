"""zstd streams of every shape, read in steps of every size, against the bytes that were compressed."""

import io
import random

import pytest
import zstandard

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.text.compression import decompressed


def random_frame(rng, sizes):
    """Its content has raw, run-length and compressed blocks."""
    makers = rng.randbytes, lambda size: b"a" * size, lambda size: (b"%d words " % size * size)[:size]
    pieces = [b"text"] + [rng.choice(makers)(rng.choice(sizes)) for _ in range(rng.randrange(4))]
    compressor = zstandard.ZstdCompressor(write_checksum=rng.random() < 0.5)
    if rng.random() < 0.5:
        return b"".join(pieces), compressor.compress(b"".join(pieces))
    stream = compressor.compressobj()
    blocks = [stream.compress(piece) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for piece in pieces]
    return b"".join(pieces), b"".join(blocks) + stream.flush()


def random_stream(rng, sizes):
    """The content, the stream, and the lengths at which the stream is whole."""
    content, data, borders = b"", b"", set()
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.3:
            data += b"\x53\x2a\x4d\x18" + (size := rng.choice(sizes)).to_bytes(4, "little") + rng.randbytes(size)
            borders.add(len(data))
        text, frame = random_frame(rng, sizes)
        padding = rng.choice([0, 0, 3, sizes[-1]])
        borders.update(range(len(data + frame), len(data + frame) + padding + 1))
        content, data = content + text, data + frame + bytes(padding)
    return content, data, borders


def test_a_whole_stream_gives_every_byte_whatever_the_steps():
    rng = random.Random(0)
    for _ in range(150):
        content, data, _ = random_stream(rng, [0, 1, 300, 65_532, 65_536, 131_068, 131_072, 300_000])
        head, stream = decompressed(io.BytesIO(data), "a.zst")
        found = b"".join(iter(lambda: stream.read(rng.choice([1, 1000, 1 << 16, 1 << 17, 1 << 20])), b""))  # noqa: B023
        assert (head, stream.tell()) == (content[: 1 << 16], len(content))
        assert found == content


def test_a_stream_that_is_cut_anywhere_inside_a_frame_is_refused():
    rng = random.Random(1)
    for _ in range(20):
        _, data, borders = random_stream(rng, [0, 1, 40, 90])
        for length in set(range(4, len(data))) - borders:
            with pytest.raises(CorpusError, match=r"a\.zst.*truncated"):
                decompressed(io.BytesIO(data[:length]), "a.zst")[1].read()


@pytest.mark.parametrize("rest", [b"\n", b"some other bytes"])
def test_other_bytes_after_a_frame_are_refused(rest):
    with pytest.raises(CorpusError, match="damaged"):
        decompressed(io.BytesIO(zstandard.compress(b"text") + rest), "a.zst")[1].read()

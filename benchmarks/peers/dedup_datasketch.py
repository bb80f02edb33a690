"""Remove near-duplicates with datasketch's MinHashLSH, verifying candidates by estimated Jaccard."""

import harness
import xxhash
from datasketch import MinHash, MinHashLSH


def main() -> None:
    args = harness.parser(__doc__, "--kept", "shards").parse_args()
    # Verification discards false candidates, so the bands are weighted against misses.
    index = MinHashLSH(threshold=harness.THRESHOLD, num_perm=harness.PERMUTATIONS, weights=(0.1, 0.9))
    # Copies share the permutations, and xxHash is faster than the default SHA-1.
    empty = MinHash(num_perm=harness.PERMUTATIONS, hashfunc=xxhash.xxh32_intdigest)
    kept: dict[str, MinHash] = {}
    for name, shingles in harness.shingled(args.shards):
        sketch = empty.copy()
        sketch.update_batch(shingles)
        if not any(sketch.jaccard(kept[other]) >= harness.THRESHOLD for other in index.query(sketch)):
            index.insert(name, sketch, check_duplication=False)
            kept[name] = sketch
    harness.write_ids(args.kept, kept)
    harness.report(["datasketch"], f"{index.b} x {index.r} bands verified at 0.8, xxHash, words split at white space")


if __name__ == "__main__":
    main()

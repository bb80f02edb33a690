"""Remove near-duplicates with rensa's deduplicator, which verifies LSH candidates by estimated Jaccard."""

from itertools import compress, islice

import harness
from rensa import RMinHashDeduplicator

BATCH = 16


def main() -> None:
    args = harness.parser(__doc__, "--kept", "shards").parse_args()
    deduplicator = RMinHashDeduplicator(threshold=harness.THRESHOLD, num_perm=harness.PERMUTATIONS, use_lsh=True)
    documents = harness.shingled(args.shards)
    kept: list[str] = []
    while batch := list(islice(documents, BATCH)):
        kept += compress((name for name, _ in batch), deduplicator.add_pairs(batch))
    harness.write_ids(args.kept, kept)
    harness.report(["rensa"], "RMinHashDeduplicator at 0.8, 128 permutations, words split at white space")


if __name__ == "__main__":
    main()

"""From the bytes of a shard to its documents."""

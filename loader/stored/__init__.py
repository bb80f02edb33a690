"""Token shards as rows."""

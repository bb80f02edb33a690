"""From a list of URLs to token shards: the `corpus` command and the stages behind it."""

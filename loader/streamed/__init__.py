"""Raw text as token shards, made during the run. A run on prepared sources imports none of this."""

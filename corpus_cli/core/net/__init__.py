"""From a source as typed to verified bytes on disk."""

"""Pushed workspaces as sources: read by ranges, or from the Hub through the cache."""

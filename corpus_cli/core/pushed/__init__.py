"""A workspace at a URL: what it holds, how it is read, and how it is written."""

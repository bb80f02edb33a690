"""Choosing documents: by name, to exclude or to find them, and by a condition."""

"""Folders and archives: which of their files count, and how those become records."""

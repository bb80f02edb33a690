"""Conversations: as documents, through a chat template, and as ids with a mask."""

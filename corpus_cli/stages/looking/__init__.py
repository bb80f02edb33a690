"""Look into a workspace: `show`, `find` and `stats`. None of them changes a manifest."""

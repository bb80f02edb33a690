"""The stored columns of documents, and the SQL that the filter, `find` and the loader ask of them."""

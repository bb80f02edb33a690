"""The text rules of Gopher, C4 and FineWeb. `table` says what they are, and `measure` computes their columns."""

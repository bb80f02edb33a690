"""The filter stage: measure each document once, and judge it from the measures."""

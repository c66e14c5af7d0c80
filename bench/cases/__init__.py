"""A module an op family, each with `cases()`."""

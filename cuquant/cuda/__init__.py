"""The GPU back end: pure planners that turn shapes into launches, and their runtime."""

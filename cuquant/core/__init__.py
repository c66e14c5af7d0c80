"""Shapes, checks, formats, formulas and ops as data. Nothing here imports the other packages."""

__version__ = "0.3.0"

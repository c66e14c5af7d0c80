"""Tests on the arrays of torch, JAX and other DLPack producers."""

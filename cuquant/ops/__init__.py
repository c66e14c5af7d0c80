"""The public functions: signatures, checks and result shapes, a module an op family."""

"""The host back end, in NumPy and ml_dtypes: written for reading, apart from the kernels."""

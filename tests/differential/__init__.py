"""Random calls of every op, checked on the simulator or a GPU: `python -m tests.differential -h`.

A case is named by a seed and a number. The cases of a hundred, such as 1200 to 1299, are a family:
they share an op, a kind of GPU and the options that select kernels, and differ in shapes, views and
values. So few cases wait for a compiler.

To add an op, write a function that takes a `Case`, and give it a share in `catalog.py`.
"""

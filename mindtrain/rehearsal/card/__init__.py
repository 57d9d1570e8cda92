"""Virtual Ascend cards: CANN's C interface served with NumPy, so that MindSpore's real runtime runs with no NPU.

Nothing in this package imports MindSpore or the portable kernels. It is the independent side of every comparison.
"""

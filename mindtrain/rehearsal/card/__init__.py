"""Virtual Ascend cards: CANN's C interface, implemented with NumPy, so that MindSpore's real runtime runs with no NPU.

Nothing in this package imports MindSpore or the portable kernels, so it is an independent reference to test them
against.
"""

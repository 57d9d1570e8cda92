"""Checking a machine, and saying what to do about each fault.

The checks import only the standard library, because anything else may be what is broken. MindSpore is loaded only in
child processes, by `mindspore_probe.py` and `kernel_probe.py`.
"""

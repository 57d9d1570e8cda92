"""Proving an Ascend job without an NPU: compile it with the real compiler, count it, and run it on virtual cards."""

"""What a run shows on a terminal: one progress bar, with the few lines that matter above it.

A worker never draws. It publishes, and its launcher or a viewer process draws, because a worker may hold the GIL for
minutes, and can say nothing once it has crashed.
"""

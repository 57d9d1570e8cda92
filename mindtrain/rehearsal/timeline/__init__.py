"""An estimate of a training step's time, from simulating the compiler's execution order at assumed rates."""

"""The parts that the built-in algorithms are written with. `canter.algorithms` exports them."""

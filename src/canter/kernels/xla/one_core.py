"""Whether the program that is being traced will run on one CPU core, where the count of operations sets its speed."""

import jax

on_one_core = jax.make_user_context(default_value=False)
"""It is set while such a program is traced. No other program uses the kernels."""

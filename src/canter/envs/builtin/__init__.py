"""Canter's own envs: JAX ports of well-known ones, and a linear system with a known optimum."""

"""Describes how an env differs from others of the same name: its arguments, its wrappers and its code."""

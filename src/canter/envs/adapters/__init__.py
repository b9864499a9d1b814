"""The kinds of env that Canter takes, one to a file."""

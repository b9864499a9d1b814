"""`init_from`: a new run from another's weights."""

"""Speed beside the peers. Run `make bench`."""

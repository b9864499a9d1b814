"""What tells an env apart from others of the same name."""

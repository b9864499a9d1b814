"""Config keys: their types, descriptions and schedules, and the files and paths that users give."""

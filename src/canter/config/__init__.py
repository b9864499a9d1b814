"""Config keys: their kinds, schedules, and the files and paths that users give."""

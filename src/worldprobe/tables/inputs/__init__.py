"""A user's table: its file, its cells, its targets and its split."""

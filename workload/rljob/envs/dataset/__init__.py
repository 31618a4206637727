"""Users' data files, from bytes to tasks."""

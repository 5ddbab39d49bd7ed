"""Users' files and data sets, read as tasks."""

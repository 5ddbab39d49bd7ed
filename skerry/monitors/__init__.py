"""Views of a run. Each is a standalone class that the flow calls directly."""

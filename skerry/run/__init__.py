"""A live run: the objects that the flow's tasks work on."""

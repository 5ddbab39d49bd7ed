"""Work that runs elsewhere, as a process or as a flow run, and keeping it running."""

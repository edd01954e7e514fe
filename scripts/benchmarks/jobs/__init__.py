"""Functions that the harness calls in a fresh process. Arguments and results are JSON; paths arrive as strings."""

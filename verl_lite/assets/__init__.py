"""The local files that a run names: which they are, which can be copied, and their copies on a node."""

"""The memory plan: what a run needs on each GPU and node, and the settings with which it fits."""

"""One episode: from a task to a scored sequence of tokens."""

"""What `verl-lite check` says of a run, without loading its weights."""

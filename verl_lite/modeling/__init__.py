"""What the trainer and the torch engine share: loading, packing and attention."""

"""What a run stores so that it can go on."""

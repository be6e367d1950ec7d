"""`verl-lite doctor`: whether this machine can train. Start with the table in catalog.py."""

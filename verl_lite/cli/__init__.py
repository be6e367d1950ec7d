"""The verl-lite command, one module for each subcommand."""

"""From the user's files to validated tasks."""

"""State machines that decide what is drawn, where it runs and when it is trained."""

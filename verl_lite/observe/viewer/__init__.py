"""`verl-lite view`: reads run folders, and serves the page that shows them."""

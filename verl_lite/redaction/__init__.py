"""Keeps secrets out of files, pages, trackers and messages. It needs only the standard library."""

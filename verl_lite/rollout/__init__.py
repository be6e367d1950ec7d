"""The engine protocol and its two engines."""

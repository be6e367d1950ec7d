"""An engine that needs only torch and transformers."""

"""The FSDP2 trainer and the reference model. They run without Ray."""

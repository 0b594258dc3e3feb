"""`save_pretrained` and `from_pretrained` for packed models."""

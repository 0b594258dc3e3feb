"""The saved form of a packed model: safetensors files, with a manifest in their metadata."""

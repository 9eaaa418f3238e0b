"""A source becomes a model: its keys and its tensors, before any type is chosen."""

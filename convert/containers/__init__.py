"""File formats: how each is read and, where we write it, packed. Nothing here knows what a tensor means."""

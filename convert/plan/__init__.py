"""Everything that is decided before a weight is read: keys, types, files and offsets."""

"""The jobs around a conversion, each one public call."""

"""The mechanisms that families are composed from, each written once."""

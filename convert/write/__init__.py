"""Carrying out a plan. Nothing is decided here."""

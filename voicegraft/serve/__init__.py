"""Talking to a model in a browser."""

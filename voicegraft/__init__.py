"""Teach language models to speak."""

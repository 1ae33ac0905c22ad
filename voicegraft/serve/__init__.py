"""Talking to a model in a browser, or through an OpenAI-style API."""

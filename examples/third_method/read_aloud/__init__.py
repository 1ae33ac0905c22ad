"""A toy method: one small transformer reads a text's bytes, and then speaks them."""

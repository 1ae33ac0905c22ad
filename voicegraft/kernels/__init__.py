"""The quick paths, each beside the plain one that it must agree with."""

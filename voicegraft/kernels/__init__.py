"""The quick paths, each beside the plain one that it must agree with. `self_check` decides which are used."""

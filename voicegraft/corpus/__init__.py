"""Dialogues, the files they come from and the shards they are stored in."""

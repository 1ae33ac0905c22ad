"""The `voicegraft` command."""

"""PRIME-Speech: a post-decoder gives a frozen speech-to-text model a voice."""

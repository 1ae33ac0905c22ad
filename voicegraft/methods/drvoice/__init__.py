"""DrVoice: a text LLM is fine-tuned to hear and to speak at 5 Hz."""

"""What the browser's fake microphone plays."""

MICROPHONE_PITCH = 700

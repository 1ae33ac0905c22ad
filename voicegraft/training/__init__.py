"""The run folder, the schedule, strategies and checkpoints."""

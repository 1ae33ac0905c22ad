"""The machinery under the LightningModules: schedule, ranks, strategies and checkpoint files. It knows no model."""

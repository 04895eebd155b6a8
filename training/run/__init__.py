"""The run folder: checkpoints, export, metrics, and what the launcher asked for."""

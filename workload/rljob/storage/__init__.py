"""The run folder: checkpoints, metrics, episodes and the export."""

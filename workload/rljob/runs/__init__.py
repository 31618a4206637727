"""Records a run: progress, checkpoints, metrics and health."""

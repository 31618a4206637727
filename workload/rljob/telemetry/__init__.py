"""Logs, Prometheus metrics and experiment trackers (TensorBoard, MLflow and Weights & Biases) for a run."""

"""The DeepSpeed back end. No other package imports DeepSpeed."""

"""The driver's side of a Gymnasium or PettingZoo job."""

"""Pure functions that compute a job's next status, and the actions to take, from the observed state."""

"""Creates and deletes the sandbox pods that drivers request. This work bypasses the queue of jobs."""

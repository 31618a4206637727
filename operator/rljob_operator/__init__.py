"""The Kubernetes operator. It creates the pods of each RLJob, and reports their progress in the job's status."""

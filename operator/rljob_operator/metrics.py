"""The operator's own Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

RECONCILE_SECONDS = Histogram("rljob_operator_reconcile_duration_seconds", "Time spent on one look at a job.")
RECONCILE_ERRORS = Counter("rljob_operator_reconcile_errors", "Looks at a job that ended in an error.")
STATUS_WRITES = Counter("rljob_operator_status_writes", "Statuses written.")
JOBS = Gauge("rljob_operator_jobs", "RLJobs in each phase.", ["phase"])

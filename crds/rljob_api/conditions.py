"""The conditions that the operator raises by itself. Those that a driver raises are `status.ALERTS`."""

DURABLE = "Durable"
EDIT_REFUSED, EVICTED_OFTEN, EARLIER_RUN = "EditRefused", "EvictedOften", "EarlierRun"
# While one of these is true, the job's owner should read it.
NOTICES = (EDIT_REFUSED, EVICTED_OFTEN, EARLIER_RUN)

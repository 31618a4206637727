"""The types of the conditions that the operator sets. Those that the driver reports are in `status.ALERT_TYPES`."""

DURABLE = "Durable"
EDIT_REFUSED = "EditRefused"
EVICTED_OFTEN = "EvictedOften"
EARLIER_RUN = "EarlierRun"
# The conditions that need the user's attention while they are true.
NOTICES = (EDIT_REFUSED, EVICTED_OFTEN, EARLIER_RUN)

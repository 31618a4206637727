"""The condition types that the operator sets besides Complete, Failed, Suspended and `status.ALERT_TYPES`."""

DURABLE = "Durable"
EDIT_REFUSED = "EditRefused"
EVICTED_OFTEN = "EvictedOften"
EARLIER_RUN = "EarlierRun"
MODEL_NOT_CACHED = "ModelNotCached"
# The conditions that need the user's attention while they are true.
NOTICES = (EDIT_REFUSED, EVICTED_OFTEN, EARLIER_RUN, MODEL_NOT_CACHED)

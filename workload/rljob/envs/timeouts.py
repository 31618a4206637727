"""Timeouts for importing rewards, tools and environment classes in a child process."""

# `timeouts.call` may be short, as it is meant for calls. Importing a large library may take longer.
MIN_IMPORT_SECONDS = 10.0
# The timeout for RLJob's own rewards and environments, which does not depend on `timeouts.call`.
BUILT_IN_IMPORT_SECONDS = 300.0

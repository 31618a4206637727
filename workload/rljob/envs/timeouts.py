"""Timeouts for importing rewards, tools and environment classes in a child process."""

# The minimum timeout for importing the user's code. spec.timeouts.call may be too short to import a large library.
MIN_IMPORT_SECONDS = 10.0
# The timeout for importing a built-in reward. For a built-in text environment it is the minimum.
BUILT_IN_IMPORT_SECONDS = 300.0

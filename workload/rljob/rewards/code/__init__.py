"""The `code` reward. It reads a row's tests here, and runs them in a sandbox with `rljob.rewards.code.harness`."""

"""The `code` reward. This package parses a row's tests and a reply's program, and `harness` runs them in a sandbox."""

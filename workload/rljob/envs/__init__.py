"""Where tasks come from, and how replies are scored."""

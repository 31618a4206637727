"""Pure decisions: from what exists to the next status and what to change."""

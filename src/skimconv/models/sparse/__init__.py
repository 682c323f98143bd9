"""Models on sparse input, whose own code runs in every call because all its sizes are data."""

"""`Stream.sweep`: what each threshold and tolerance gains, and what it costs."""

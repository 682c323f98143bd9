"""Only what pickles of earlier releases name."""

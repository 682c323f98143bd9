"""Random calls and models, each fixed by its number, against a reference. See `make fuzz`."""

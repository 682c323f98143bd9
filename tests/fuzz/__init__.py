"""Random calls, each fixed by its number, against the float64 reference. See `make fuzz`."""

"""What each release promised, as files that it wrote and that all later code must still read."""

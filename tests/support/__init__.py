"""What the tests share: the reference, operands, strategies and comparisons."""

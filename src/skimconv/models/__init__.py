"""Whole, unmodified models."""

"""Switches that programs set on spconv."""

SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True  # without effect

"""Switches that programs set on spconv. None of them has an effect here."""

SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True

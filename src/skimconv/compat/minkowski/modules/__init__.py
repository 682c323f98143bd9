"""`MinkowskiEngine.modules`."""

from skimconv.compat.minkowski.modules import resnet_block

__all__ = ["resnet_block"]

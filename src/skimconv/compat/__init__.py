"""The interfaces of other sparse-convolution libraries, on skimconv's kernels."""

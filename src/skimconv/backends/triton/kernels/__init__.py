"""The kernels. Offsets and strides count elements. Sums are float32, or float64 for float64."""

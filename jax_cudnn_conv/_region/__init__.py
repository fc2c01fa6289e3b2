"""Regions: the pointwise programs, with their stores and sums, that our kernels run."""

"""Array algorithms that are not sums of products."""

"""Accuracy-aware mixed precision gives more precision to the nodes that cause the most error."""

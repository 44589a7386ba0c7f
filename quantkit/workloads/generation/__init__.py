"""Models that generate text through a cache."""

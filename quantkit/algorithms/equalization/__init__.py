"""Cross-layer equalization (Nagel et al., 2019) evens out the channels that pass between layers."""

"""SmoothQuant (Xiao et al., 2023) moves the outliers of an activation into the weights that read it."""

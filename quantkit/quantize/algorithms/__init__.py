"""SmoothQuant, cross-layer equalization, GPTQ and bias correction."""

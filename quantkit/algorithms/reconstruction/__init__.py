"""Layer-wise reconstruction fits each quantized layer to the float output. `--effort high` asks for it."""

"""Layer-wise reconstruction, which `--effort high` asks for."""

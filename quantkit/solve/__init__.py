"""From a plan and statistics to float rewrites and quantization parameters."""

"""The jobs that models do, a file each: how one is recognised, decoded, compared with float and scored."""

"""The options, each declared once for the command line, config files and Python."""

"""This package is the command line, and the only code that prints."""

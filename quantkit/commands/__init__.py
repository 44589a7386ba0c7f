"""This package has a module for each command, and the config that the options are resolved into."""

"""Each option is declared here once, for the command line, config files and Python."""

"""What each command does, from options that have been checked to a typed result."""

"""This package holds the errors, the events and the few types that every stage shares."""

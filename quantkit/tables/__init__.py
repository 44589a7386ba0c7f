"""Range tables that other tools read and write; a file a format."""

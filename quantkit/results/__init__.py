"""What each command found, as frozen dataclasses. Their fields are the public JSON; nothing heavy is imported."""

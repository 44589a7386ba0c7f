"""These are the versions of quantkit and of its JSON."""

VERSION = "0.3.0"
# This numbers the JSON that commands print. Fields may be added under the same number, and none is ever taken away.
SCHEMA = 1

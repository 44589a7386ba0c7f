"""The version numbers."""

VERSION = "0.2.0"
# Of the JSON that commands print. Fields may be added under the same number, and none is ever taken away.
SCHEMA = 1

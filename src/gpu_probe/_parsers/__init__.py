"""Pure parsers of other tools' output."""

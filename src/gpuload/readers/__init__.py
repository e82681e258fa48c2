"""Find a checkpoint's files, and parse and validate their headers."""

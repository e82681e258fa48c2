"""What a load will read, where it lands and what memory it may use. Nothing here starts a thread or reads a byte."""

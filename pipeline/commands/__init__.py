"""What each command does once its options are read: run, and tell the user how it went."""

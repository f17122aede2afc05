"""The stream-dm command."""

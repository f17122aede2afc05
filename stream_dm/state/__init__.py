"""What operators keep between steps, and how it is stored."""

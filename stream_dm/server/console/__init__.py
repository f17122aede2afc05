"""The page that shows a running engine to the people on call."""

"""The connectors that ship with stream-dm. The engine finds them by entry point."""

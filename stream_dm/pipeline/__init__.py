"""SQL files run from Python, on frames or on pushed rows."""

"""Running a plan spread over key ranges. Nothing here does input or output."""

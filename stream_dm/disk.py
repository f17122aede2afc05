"""What the state folder and file sinks both need of the disk."""

import os
from pathlib import Path


def sync_folder(folder: Path) -> None:
    """Makes the names that were created or renamed in it survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

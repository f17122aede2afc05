"""Sequential state machines over ordered batches."""

"""Match the rows of a batch with the stored rows."""

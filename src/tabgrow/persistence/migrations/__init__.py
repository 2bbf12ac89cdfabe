"""Convert the files of released formats to the current format."""

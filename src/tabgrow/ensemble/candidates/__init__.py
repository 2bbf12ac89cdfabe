"""The kinds of members that an ensemble may get, and the state of the loop that fits them."""

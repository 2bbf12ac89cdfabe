"""In-context learning models, their protocol, and the numerical routines that they share."""

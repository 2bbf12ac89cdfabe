"""The research commands. Each function is named after its command, and imports lazily."""

"""Generated features, and linear models on basis expansions."""

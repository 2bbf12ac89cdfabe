"""Everything that differs between classification and regression."""

"""The parts of the analyses that differ between classification and regression."""

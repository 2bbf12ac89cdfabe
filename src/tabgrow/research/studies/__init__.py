"""The experiments of the BETA and TabII papers, and the statistical estimators that they use."""

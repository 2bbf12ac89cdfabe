"""Other libraries' models, configured for comparison with tabgrow."""

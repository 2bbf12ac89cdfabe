"""The `Predictor` protocol, and predictors that correct another predictor."""

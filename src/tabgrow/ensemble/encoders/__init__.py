"""BETA's trainable encoders, which transform the features for a frozen backbone."""

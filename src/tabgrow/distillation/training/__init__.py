"""Train a student on the teacher's predictions for synthetic rows. Start with `pipeline.py`."""

"""Apply the migrations from a file's format to the current one, in order."""

from tabgrow.persistence.migrations.format_1 import convert_to_format_2
from tabgrow.persistence.migrations.format_2 import convert_to_format_3
from tabgrow.persistence.migrations.format_2_rows import restore_training_data
from tabgrow.training.model import Model
from tabgrow.utils.codec import Tree


def migrate_tree(tree: Tree) -> Tree:
    """Return the tree in the current layout. Its "format" stays that of the file."""
    if tree["format"] < 2:
        tree = convert_to_format_2(tree)
    if tree["format"] < 3:
        tree = convert_to_format_3(tree)
    return tree


def migrate_model(model: Model, tree: Tree) -> Model:
    """Complete the steps that need the decoded model. `tree` is from `migrate_tree`."""
    return restore_training_data(model, tree["model"]) if tree["format"] < 3 else model

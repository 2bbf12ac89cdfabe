"""Stop training a member whose learning curve shows that it will get no stacking weight."""

from collections.abc import Sequence

MAX_LOSS_RATIO = 1.25  # to the loss of the earlier members' stack


def is_uncompetitive(losses: Sequence[float], stack_loss: float) -> bool:
    """`losses` are validation losses at equal intervals of training.

    The forecast is optimistic: two more doublings of the training each gain as much as the last.
    """
    forecast_loss = losses[-1] - 2 * (losses[(len(losses) - 1) // 2] - losses[-1])
    return forecast_loss > MAX_LOSS_RATIO * stack_loss

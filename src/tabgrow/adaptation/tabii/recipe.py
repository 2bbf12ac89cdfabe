"""The configuration of TabII. The paper gives no sizes or loss weights, so these are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TabIIRecipe:
    """The settings of TabII. Pass one to `grow` as `method=` to change a setting or ablate a part.

    Parameters
    ----------
    language_model : str or None, default="sentence-transformers/all-MiniLM-L6-v2"
        A model name on the Hugging Face hub, or a directory. None disables the prompt.
    target : str or None, default=None
        The prompt's name for what is predicted. None uses the name of the labels.
    descriptions : mapping of str to str, default={}
        The prompt's description of each column, by name.
    room : float, default=1.0
        The number of slots per new column, at least 1. A later `grow` uses the spare ones.
    adapter : bool, default=True
        Whether to fine-tune a copy of the backbone with low-rank adaptation.
    row_attention : bool, default=True
        False leaves only attention across columns.
    training_rows : bool, default=True
        False trains on the new rows only, without the base model's training rows.
    trust : float or None, default=0.5
        The fraction of the new columns' effect on the network's logits that is added to the base
        model's logits. With None the network predicts alone, as in the paper.
    soft_labels : bool, default=True
        Whether pseudo-labels are the base probabilities. False uses the most probable class, as in
        the paper.
    pseudo_weight : float, default=0.5
        The weight of a pseudo-label: lambda in equation 12.
    contrast_weight : float, default=0.1
        The weight of the contrastive loss: alpha in equation 13.
    consolidation : float, default=100.0
        The strength of elastic weight consolidation: lambda in equation 9.
    masked_share : float, default=0.3
        The fraction of the values that the masked view replaces with placeholders.
    temperature : float, default=0.3
        The temperature of the contrastive loss.
    rank : int, default=4
        The rank of the adapter's weight updates.
    width : int, default=24
        The width of a token.
    blocks : int, default=2
        The number of attention blocks.
    batch_rows : int, default=96
        The number of new rows in a batch. It has as many of the base model's training rows.
    context_rows : int, default=192
        The size of the adapter's context.
    steps : int, default=100
    learning_rate : float, default=0.003
    """

    language_model: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    target: str | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)
    room: float = 1.0
    adapter: bool = True
    row_attention: bool = True
    training_rows: bool = True
    trust: float | None = 0.5
    soft_labels: bool = True
    pseudo_weight: float = 0.5
    contrast_weight: float = 0.1
    consolidation: float = 100.0
    masked_share: float = 0.3
    temperature: float = 0.3
    rank: int = 4
    width: int = 24
    blocks: int = 2
    batch_rows: int = 96
    context_rows: int = 192
    steps: int = 100
    learning_rate: float = 3e-3

    def __post_init__(self) -> None:
        if self.room < 1:
            raise ValueError(f"room must be 1 or more, not {self.room}.")

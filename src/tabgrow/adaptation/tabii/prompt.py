"""The prompt encoder (section 3.3.1): language-model embeddings of the task and its columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tabgrow.utils.extras import require_extra
from tabgrow.utils.seeding import use_private_generator

MAX_CHUNK_TOKENS = 256  # a longer prompt is encoded in several chunks


class EncodedPrompts(NamedTuple):
    """The embeddings of an earlier fit, with which a refit needs no language model."""

    task: Tensor  # (width,)
    by_column: Mapping[str, Tensor]

    def stack_vectors(self, feature_columns: Sequence[str]) -> Tensor:
        """Return (1 + feature, width). A column that was added later gets the task's embedding."""
        vectors = (self.by_column.get(name, self.task) for name in feature_columns)
        return torch.stack([self.task, *vectors])


def build_prompts(
    target: str,
    base_columns: Sequence[str],
    new_columns: Sequence[str],
    descriptions: Mapping[str, str],
) -> tuple[str, dict[str, str]]:
    """Return the task's prompt, and each column's prompt by name."""
    names = [*base_columns, *new_columns]
    if unknown_names := sorted(set(descriptions) - set(names)):
        raise ValueError(
            f"descriptions has keys that are not columns of the table: {unknown_names}. "
            "Correct or remove them."
        )
    described = {
        name: f"{name} ({descriptions[name]})" if name in descriptions else name for name in names
    }
    base_list = ", ".join(described[name] for name in base_columns)
    new_list = ", ".join(described[name] for name in new_columns)
    task_prompt = (
        f"Predict {target} from a table. At first its columns were: {base_list}. "
        f"These columns came later, and deserve special attention: {new_list}."
    )
    return task_prompt, {name: f"{text}, to predict {target}" for name, text in described.items()}


@torch.no_grad()
def encode_prompts(prompts: Sequence[str], language_model: str) -> Tensor:
    """Return the mean-pooled last hidden states (prompt, width), normalized to unit length."""
    with require_extra("text"):
        from transformers import AutoModel, AutoTokenizer

    try:
        with use_private_generator():
            tokenizer = AutoTokenizer.from_pretrained(language_model, trust_remote_code=False)
            model = AutoModel.from_pretrained(language_model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OSError(
            f"language_model={language_model!r} could not be loaded: {error} Pass the name of a "
            "model on the Hugging Face hub, or a directory that contains one."
        ) from error
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model

    def encode_prompt(prompt: str) -> Tensor:
        chunks = tokenizer(
            [prompt], truncation=True, max_length=MAX_CHUNK_TOKENS, return_overflowing_tokens=True
        )["input_ids"]
        states = [encoder(input_ids=torch.tensor([ids])).last_hidden_state[0] for ids in chunks]
        return torch.cat(states).float().mean(0)

    vectors = {prompt: encode_prompt(prompt) for prompt in set(prompts)}
    return normalize(torch.stack([vectors[prompt] for prompt in prompts]))

"""Builds teachers for the tiny models, and scores rows with them in plain torch."""

from tests.support import reference, tiny


def make_random(folder, model_type="llama", tokenizer=None, **changes):
    """Saves an untrained model with the tiny models' tokenizer."""
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return tiny.make_random(folder, model_type, **({"max_position_embeddings": 512} | changes))


def own_log_p(model, row):
    """Returns the model's log-probability of each sampled token of the row, at temperature 1."""
    log_p = reference.distributions(model, row, temperature=1)
    return log_p[range(len(row.log_mu_N)), row.tokens_T[row.sampled_T].tolist()]

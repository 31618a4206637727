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


def make_trained(folder):
    """Saves a tiny model that knows the answers of `tiny.tasks`."""

    def make_example(rng):
        word, answer = rng.choice(list(tiny.ANSWERS.items()))
        return f"<|user|>{rng.randrange(400)} {word}<|end|><|assistant|>{answer}<|end|>"

    return tiny.make_model(folder, make_example=make_example, steps=100)


def spec(pupil, teacher, data, /, inference=None, **changes):
    """Returns the spec of a job in which the pupil learns `tiny.tasks` from the teacher.

    `inference` gives the teacher engines of its own.
    """
    settings = {"name": str(teacher)} | ({} if inference is None else {"inference": inference})
    algorithm = {"name": "distill", "groupSize": 1, "groupsPerStep": 96, "learningRate": 1e-3}
    return tiny.spec(pupil, data, **({"teacher": settings, "algorithm": algorithm} | changes))

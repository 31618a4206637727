"""Makes a colocated job take turns where both sides fit, as they always do on a CPU."""

from rljob.inference.transformers_engine import TransformersEngine
from rljob.jobs.language.colocation import Colocation


def unmap_weights(engine):
    """Gives a transformers engine's weights memory of their own. On a CPU they are mapped files, which stay put."""
    for parameter in engine._model.parameters():
        parameter.data = parameter.data.clone()


def force(monkeypatch):
    """Applies to the jobs that run in this process."""
    start_engine = TransformersEngine.__init__

    def start_and_unmap(engine, config):
        start_engine(engine, config)
        unmap_weights(engine)

    monkeypatch.setattr(TransformersEngine, "__init__", start_and_unmap)
    monkeypatch.setattr(Colocation, "_both_fit", lambda self, plan: False)

"""A fake actor runtime. Its actors are plain objects, and their calls run only while the driver waits.

The driver's orchestration runs on it unchanged, on one thread and in a fixed order, and a test can kill an actor at any
call.
"""

import itertools
from collections import defaultdict

from rljob.actors.base import ActorDied, Future, Handle, Location

# A fake actor returns this from a call that must not finish yet. The call is made again at the next wait.
PENDING = object()


class FakeFuture(Future):
    def __init__(self, actor_id=None, value=PENDING):
        self.actor_id = actor_id
        self.value = value
        self.error = None

    @property
    def done(self):
        return self.value is not PENDING or self.error is not None

    def result(self):
        if self.error:
            raise self.error
        assert self.done
        return self.value

    def __await__(self):
        raise NotImplementedError


class FakeHandle(Handle):
    def __init__(self, runtime, name, actor):
        self.runtime = runtime
        self.id = name
        self.actor = actor
        self.alive = True

    def _submit(self, method, args, kwargs, results):
        futures = [FakeFuture(self.id) for _ in range(results)]
        self.runtime.unfinished.append((self, method, args, futures))
        return futures


class FakeActor:
    """The base class of fake actors. Any method that a subclass does not define returns None."""

    def __getattr__(self, method):
        return lambda *_: None

    def wait_for_failure(self):
        return PENDING

    def locate(self, *_):
        return Location("node", "host")

    claim_devices = start_as_replacement = locate


class FakeRuntime:
    """Runs fake actors. `actors` holds their handles by names such as "trainer 0"."""

    shares_process = False

    def __init__(self, fakes):
        """`fakes` maps each real actor class to a factory of its fake."""
        self.fakes = fakes
        self.actors = {}
        self.unfinished = []
        self.calls = []
        """The actor id, method name and arguments of each finished call."""
        self.before_call = lambda actor, method, args: None
        self._numbers = defaultdict(itertools.count)
        self._idle_waits = 0

    def spawn(self, actor_class, placement):
        name = f"{actor_class.__name__.removesuffix('Actor').lower()} {next(self._numbers[actor_class])}"
        self.actors[name] = FakeHandle(self, name, self.fakes[actor_class]())
        return self.actors[name]

    def kill(self, actor):
        actor.alive = False

    def kill_at(self, name, method, when=lambda *args: True):
        """Makes the named actor die when it gets a call of `method` whose arguments satisfy `when`."""
        earlier = self.before_call

        def before_call(actor, called, args):
            earlier(actor, called, args)
            if (actor.id, called) == (name, method) and when(*args):
                self.kill(actor)

        self.before_call = before_call

    def put(self, value):
        return FakeFuture(value=value)

    def wait(self, futures, count, timeout):
        self.unfinished = [call for call in list(self.unfinished) if not self._finish(*call)]
        ready = [future for future in futures if future.done]
        self._idle_waits = 0 if ready else self._idle_waits + 1
        assert self._idle_waits < 1000, "the driver waits for something that will never happen"
        return ready

    def kill_stuck(self, actor, location):
        self.kill(actor)
        return ""

    def run_on_node(self, location, function):
        return function()

    def _finish(self, actor, method, args, futures):
        """Runs one queued call, and returns whether it has finished."""
        self.before_call(actor, method, args)
        try:
            if not actor.alive:
                raise ActorDied
            value = getattr(actor.actor, method)(*args)
        except AssertionError:
            raise
        except Exception as error:
            for future in futures:
                future.error = error
            return True
        if value is PENDING:
            return False
        self.calls.append((actor.id, method, args))
        for future, part in zip(futures, value if len(futures) > 1 else [value], strict=True):
            future.value = part
        return True

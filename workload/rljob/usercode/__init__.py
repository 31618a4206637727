"""Runs users' rewards, tools and text environments in subprocesses, so that a hang or a crash fails one call.

`pool.UserCodePool` is the entry point. Each subprocess wraps the user's object in an *adapter*, a class of RLJob's that
knows how to call that kind of object. An *in-process* job (`rljob run --in-process`) has no such subprocesses: the code
runs on the main thread, where a hang is interrupted but a crash ends the job.
"""

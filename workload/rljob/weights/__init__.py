"""Sends weights from the trainer to the inference engines: the broadcast, and the rendezvous that sets it up."""

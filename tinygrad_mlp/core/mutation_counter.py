"""Counts changes of metadata, such as `requires_grad`. Guards on it are skipped between them."""

from .storage import next_sequence_number

global_version = 0


def increment_version() -> None:
    global global_version
    global_version = next_sequence_number()

"""What a store has kept of the logs of a cluster's job."""

from muster.engine.state.kept_logs import text_of


def log_tails(store, state):
    return [text_of(stored) for stored in store.kept_logs(state.name, state.job.number, state)]

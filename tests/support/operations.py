"""An apply's Operation on a real store, for tests that call a provisioner themselves."""

import contextlib

from muster.engine.apply.operation import ApplyOperation
from muster.engine.apply.options import Options
from muster.engine.cluster import Cluster
from muster.engine.state.keys import create_keys
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction


@contextlib.contextmanager
def operation_for(folder, plan, state=None):
    """Holds the lock of a store in `folder`, which first gets `state` if one is given."""
    with Transaction(Store(str(folder)), plan.name, "apply") as transaction:
        if state or not transaction.current:
            create_keys(transaction)
        if state:
            transaction.save(state)
        cluster = Cluster(transaction.store, plan.name, plan.cloud)
        operation = ApplyOperation(cluster, plan, transaction, print, Options(), (), lambda: None)
        with contextlib.closing(operation):
            yield operation

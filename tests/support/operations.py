"""An apply's Operation on a real store, for tests that call a provisioner themselves."""

import contextlib

from muster.engine.apply.operation import ApplyOperation
from muster.engine.state.keys import create_keys
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction


@contextlib.contextmanager
def operation_for(folder, plan, state=None):
    """Holds the lock of a store in `folder`, which first gets `state` if one is given."""
    with Transaction(Store(str(folder)), plan.name, "apply") as transaction:
        if state:
            create_keys(transaction)
            transaction.save(state)
        with contextlib.closing(ApplyOperation(plan, transaction, print, {}, (), lambda: None)) as operation:
            yield operation

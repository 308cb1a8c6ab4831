"""A training loop that goes on from its last checkpoint."""

import json
import os
import sys
import time
from pathlib import Path

checkpoint = Path(sys.argv[1])
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"epoch": 0, "weight": 0.0}
while state["epoch"] < int(os.environ["EPOCHS"]):
    time.sleep(1)  # stands for the real work
    state = {"epoch": state["epoch"] + 1, "weight": (state["weight"] + 1) / 2}
    # A bucket replaces an object whole, so a preemption leaves either the old checkpoint or the new.
    checkpoint.write_text(json.dumps(state))
    print(f"epoch {state['epoch']}: weight {state['weight']}")

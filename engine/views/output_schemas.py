"""The JSON Schemas of the reports. Run as a module, this writes them into the folder that it is given."""

import sys
from pathlib import Path

import msgspec

from muster.engine.views.history import HistoryReport
from muster.engine.views.reports import (
    DriftReport,
    OffersReport,
    PlanReport,
    Report,
    StatusReport,
    ValidateReport,
    to_json,
)


def schemas() -> dict[str, str]:
    kinds = {
        "messages": Report,
        "validate": ValidateReport,
        "plan": PlanReport,
        "status": StatusReport,
        "offers": OffersReport,
        "drift": DriftReport,
        "history": HistoryReport,
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.schema.json": to_json(dialect | msgspec.json.schema(kind)) + "\n" for name, kind in kinds.items()}


if __name__ == "__main__":
    for file_name, text in schemas().items():
        Path(sys.argv[1], file_name).write_text(text)

"""The JSON Schemas of the reports. Run as a module, this writes them into the folder that it is given."""

import sys
from pathlib import Path

import msgspec

from muster.engine.api import job_reports, reports


def schemas() -> dict[str, str]:
    kinds = {
        "messages": reports.Report,
        "validate": reports.ValidateReport,
        "plan": reports.PlanReport,
        "status": reports.StatusReport,
        "offers": reports.OffersReport,
        "drift": reports.DriftReport,
        "cost": reports.CostReport,
        "history": reports.HistoryReport,
        "jobs": job_reports.JobsReport,
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.schema.json": reports.to_json(dialect | msgspec.json.schema(kind)) + "\n"
        for name, kind in kinds.items()
    }


if __name__ == "__main__":
    for file_name, text in schemas().items():
        Path(sys.argv[1], file_name).write_text(text)

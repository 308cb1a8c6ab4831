"""The steps of action.yml: `run` does the command, and `comment` posts its plan once that is uploaded."""

import sys

from muster.engine.api import reporting, reports
from muster.engine.ci import commands, comments, workflow
from muster.engine.ci.github import retried
from muster.engine.ci.workflow import Inputs
from muster.engine.views.markdown import messages_markdown
from muster.schemas.diagnostics import Diagnostic, MusterError, error
from muster.stacks.interrupts import keep_interrupts


def main(step: str) -> int:
    try:
        return retried(comments.post_draft) if step == "comment" else commands.run(Inputs.read())
    except MusterError as problem:
        return _fail(*problem.diagnostics)
    except OSError as problem:
        return _fail(error("System error", f"{problem}."))
    except KeyboardInterrupt:
        return _fail(error("Interrupted"))


def _fail(*diagnostics: Diagnostic) -> int:
    report = reports.Report(diagnostics=reporting.messages(diagnostics))
    workflow.annotate(report.diagnostics)
    workflow.summarize(messages_markdown(report))
    return 1


if __name__ == "__main__":
    keep_interrupts()
    sys.exit(main(sys.argv[-1]))

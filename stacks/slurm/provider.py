"""The Pulumi provider of allocations. The engine starts it as `pulumi-resource-musterslurm SETTINGS`."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Callable
from typing import TypeVar

from pulumi.provider.experimental import provider as rpc
from pulumi.provider.experimental import server

from muster.schemas.diagnostics import MusterError
from muster.stacks.pulumi.provider_errors import as_message
from muster.stacks.slurm.allocations import Allocations
from muster.stacks.slurm.shell import Shell

T = TypeVar("T")


class SlurmProvider(rpc.Provider):
    """Manages jobs with the inputs `key`, `options` and `saveSeconds`. None changes: a new request has a new key."""

    def __init__(self, words: list[str], name: str, lineage: str, home: str) -> None:
        """`words` lead to the login node, through the engine's own connection."""
        self._words, self._cluster = words, (name, lineage, home)

    async def diff(self, request: rpc.DiffRequest) -> rpc.DiffResponse:
        return rpc.DiffResponse(changes=False)

    async def create(self, request: rpc.CreateRequest) -> rpc.CreateResponse:
        given = request.properties
        if request.preview:
            return rpc.CreateResponse("", given)
        key, options, save = (str(given[name].value) for name in ("key", "options", "saveSeconds"))
        return rpc.CreateResponse(await self._run(lambda jobs: jobs.submit(key, json.loads(options), int(save))), given)

    async def read(self, request: rpc.ReadRequest) -> rpc.ReadResponse:
        if any(job.id == request.resource_id and job.is_live for job in await self._run(Allocations.jobs)):
            return rpc.ReadResponse(request.resource_id, request.properties, request.inputs)
        return rpc.ReadResponse("")

    async def delete(self, request: rpc.DeleteRequest) -> None:
        await self._run(lambda jobs: jobs.cancel([request.resource_id]))

    async def _run(self, action: Callable[[Allocations], T]) -> T:
        def run() -> T:
            with contextlib.closing(Shell(self._words)) as shell:
                shell.call("find_slurm")
                return action(Allocations(shell, *self._cluster))

        try:
            return await asyncio.to_thread(run)
        except MusterError as problem:
            raise RuntimeError(as_message(problem)) from None


if __name__ == "__main__":
    server.main(sys.argv[2:], "1.0.0", SlurmProvider(*json.loads(sys.argv[1])))

"""Service accounts, and the project as Resource Manager sees it."""

import re

from tests.support.gcp.refusals import Refusal
from tests.support.gcp.world import HOME, PROJECT, PROJECT_NUMBER, answers, fingerprint, last

_API = "iam.projects.serviceAccounts."


@answers("cloudresourcemanager.projects.get")
def project(world, call):
    return {"projectId": PROJECT, "projectNumber": PROJECT_NUMBER, "name": PROJECT, "lifecycleState": "ACTIVE"}


@answers("cloudresourcemanager.projects.getEffectiveOrgPolicy")
def org_policy(world, call):
    constraint = call.body["constraint"]
    enforced = {
        "constraints/compute.requireOsLogin": world.require_os_login,
        "constraints/compute.disableSerialPortLogging": world.forbid_serial_logging,
    }.get(constraint)
    return {"constraint": constraint, "booleanPolicy": {"enforced": True} if enforced else {}}


@answers(_API + "create")
def create(world, call):
    name = call.body["accountId"]
    if not re.fullmatch(r"[a-z][-a-z0-9]{4,28}[a-z0-9]", name):
        raise Refusal(400, f'The account ID "{name}" must have 6 to 30 lowercase letters, digits and hyphens.')
    email = f"{name}@{PROJECT}.iam.gserviceaccount.com"
    if (path := f"{HOME}/serviceAccounts/{email}") in world.resources:
        raise Refusal(409, f"Service account {name} already exists within project {HOME}.")
    own = {"name": path, "email": email, "projectId": PROJECT, "uniqueId": world.number(), "etag": fingerprint(path)}
    world.resources[path] = call.body.get("serviceAccount", {}) | own
    return world.resources[path]


@answers(_API + "get")
def get(world, call):
    for account in world.every("serviceAccounts"):
        if last(call.path) in (account["email"], account.get("uniqueId")):
            return account
    raise Refusal(404, "Unknown service account")


@answers(_API + "list")
def list_(world, call):
    return world.page(call, world.every("serviceAccounts"), "accounts")


@answers(_API + "patch")
def patch(world, call):
    account = get(world, call)
    for key in call.body["updateMask"].replace("display_name", "displayName").split(","):
        account[key] = call.body["serviceAccount"].get(key)
    return account


@answers(_API + "delete")
def delete(world, call):
    account = world.resources.pop(get(world, call)["name"])
    member = f"serviceAccount:{account['email']}"
    for policy in world.policies.values():  # its bindings stay behind, under another name
        for binding in policy["bindings"]:
            renamed = f"deleted:{member}?uid={account.get('uniqueId')}"
            binding["members"] = [renamed if other == member else other for other in binding["members"]]
    return {}

"""Buckets, their IAM policies, and what those allow a machine."""

import copy
import re

from tests.support.gcp.refusals import Refusal
from tests.support.gcp.world import HOME, PROJECT, PROJECT_NUMBER, answers, check_labels, fingerprint, now

_READ = {"storage.objects.get", "storage.objects.list"}
_WRITE = {"storage.objects.create", "storage.objects.delete", "storage.objects.update"}
_ROLES = {
    "roles/storage.objectViewer": _READ,
    "roles/storage.objectCreator": {"storage.objects.create"},
    "roles/storage.objectUser": _READ | _WRITE,
    "roles/storage.objectAdmin": _READ | _WRITE,
    "roles/storage.legacyObjectReader": {"storage.objects.get"},
    "roles/storage.legacyBucketReader": {"storage.buckets.get", "storage.objects.list"},
    "roles/storage.legacyBucketWriter": {"storage.buckets.get", "storage.objects.list"} | _WRITE,
    "roles/storage.legacyBucketOwner": {"storage.buckets.get", "storage.objects.list"} | _WRITE,
    "roles/storage.admin": {"storage.buckets.get"} | _READ | _WRITE,
}
_WRITING_SCOPES = ("cloud-platform", "devstorage.full_control", "devstorage.read_write")


def authorize(world, call, name, permission):
    """A machine has what the policy gives its account. The user has all but what a test has denied."""
    if host := world.machines.holder_of(call.token):
        enough = _WRITING_SCOPES + (() if permission in _WRITE else ("devstorage.read_only",))
        if not any(scope.endswith(enough) for scope in host.scopes):
            raise Refusal(403, "Provided scope(s) are not authorized")
        members = {f"serviceAccount:{host.account}", "allUsers", "allAuthenticatedUsers"}
        bindings = world.policies.get(name, {}).get("bindings", ())
        if any(members & set(b["members"]) and permission in _ROLES.get(b["role"], ()) for b in bindings):
            return
    elif (name, permission) not in world.denied:
        return
    who = host.account if host else "user@example.com"
    denied = f"Permission '{permission}' denied on resource (or it may not exist)."
    raise Refusal(403, f"{who} does not have {permission} access to the Google Cloud Storage bucket. {denied}")


def open_bucket(world, call, permission, parameter="bucket"):
    name = call.params[parameter]
    if f"b/{name}" not in world.resources:
        raise Refusal(404, "The specified bucket does not exist.")
    authorize(world, call, name, permission)
    return world.resources[f"b/{name}"]


def add_bucket(world, name, /, **fields):
    defaults = {"kind": "storage#bucket", "id": name, "name": name, "projectNumber": PROJECT_NUMBER}
    defaults |= {"storageClass": "STANDARD", "metageneration": "1", "timeCreated": now(), "updated": now()}
    defaults["selfLink"] = f"https://www.googleapis.com/storage/v1/b/{name}"
    defaults["iamConfiguration"] = {"uniformBucketLevelAccess": {"enabled": True}}
    world.resources[f"b/{name}"] = defaults | fields | {"location": fields.get("location", "US").upper()}
    owners = {"role": "roles/storage.legacyBucketOwner", "members": [f"projectOwner:{PROJECT}"]}
    world.policies[name], world.objects[name] = {"bindings": [owners]}, {}
    return world.resources[f"b/{name}"]


@answers("storage.buckets.insert")
def insert(world, call):
    name = call.body["name"]
    authorize(world, call, name, "storage.buckets.create")
    if not re.fullmatch(r"(?!goog)[a-z0-9][a-z0-9._-]{1,61}[a-z0-9]", name):
        raise Refusal(400, f"Invalid bucket name: '{name}'")
    if f"b/{name}" in world.resources:
        raise Refusal(
            409, "Your previous request to create the named bucket succeeded and you already own it.", "conflict"
        )
    check_labels(call.body.get("labels"))
    return add_bucket(world, name, **copy.deepcopy(call.body))


@answers("storage.buckets.get")
def get(world, call):
    return open_bucket(world, call, "storage.buckets.get")


@answers("storage.buckets.list")
def list_(world, call):
    authorize(world, call, "", "storage.buckets.list")
    return world.page(call, [b for b in world.under("b") if b["name"].startswith(call.params.get("prefix", ""))])


@answers("storage.buckets.patch")
def patch(world, call):
    bucket = open_bucket(world, call, "storage.buckets.update")
    merged = (bucket.get("labels") or {}) | (call.body.get("labels") or {})
    labels = {key: value for key, value in merged.items() if value is not None}
    check_labels(labels)
    bucket.update(copy.deepcopy(call.body), labels=labels, metageneration=str(int(bucket["metageneration"]) + 1))
    return bucket


@answers("storage.buckets.delete")
def delete(world, call):
    name = open_bucket(world, call, "storage.buckets.delete")["name"]
    if world.objects[name]:
        raise Refusal(409, "The bucket you tried to delete is not empty.", "conflict")
    del world.resources[f"b/{name}"], world.policies[name], world.objects[name]


@answers("storage.anywhereCaches.list")
def no_caches(world, call):
    return {}


def _policy(world, name):
    bindings = world.policies[name]["bindings"]
    version = 3 if any(binding.get("condition") for binding in bindings) else 1
    return {"kind": "storage#policy", "version": version, "bindings": bindings, "etag": fingerprint(bindings)}


@answers("storage.buckets.getIamPolicy")
def get_policy(world, call):
    policy = _policy(world, open_bucket(world, call, "storage.buckets.getIamPolicy")["name"])
    if policy["version"] > int(call.params.get("optionsRequestedPolicyVersion", 1)):
        raise Refusal(400, "Requested policy version (1) cannot be less than the existing policy version (3).")
    return policy


@answers("storage.buckets.setIamPolicy")
def set_policy(world, call):
    bucket = open_bucket(world, call, "storage.buckets.setIamPolicy")
    if call.body.get("etag") not in (None, _policy(world, bucket["name"])["etag"]):
        raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
    bindings = [binding for binding in copy.deepcopy(call.body.get("bindings") or []) if binding.get("members")]
    uniform = bucket["iamConfiguration"].get("uniformBucketLevelAccess", {}).get("enabled")
    for binding in bindings:
        if binding["role"] not in _ROLES:
            raise Refusal(400, f"Role {binding['role']} is not supported for this resource.")
        if binding.get("condition") and not uniform:
            raise Refusal(412, "To set IAM conditions in this bucket, enable uniform bucket-level access.")
        if binding.get("condition") and call.body.get("version") != 3:
            raise Refusal(400, "A policy with conditions must have version 3.")
        for kind, _, email in (member.partition(":") for member in binding["members"]):
            if kind == "serviceAccount" and f"{HOME}/serviceAccounts/{email}" not in world.resources:
                raise Refusal(400, f"Service account {email} does not exist.")
    world.policies[bucket["name"]] = {"bindings": bindings}
    return _policy(world, bucket["name"])


@answers("storage.buckets.testIamPermissions")
def held_permissions(world, call):
    def held(permission):
        try:
            return open_bucket(world, call, permission)
        except Refusal as refusal:
            if refusal.status == 404:
                raise
            return None

    return {"permissions": list(filter(held, call.params["permissions"]))}

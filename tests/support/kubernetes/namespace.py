"""A namespace of the cluster in KUBECONFIG, and a login that has exactly the Role which the manual gives."""

import contextlib
import json
import os
import re
import subprocess
import uuid

import yaml

from tests.support.kubernetes.build import PLAIN, TOOLS
from tests.support.lab import eventually
from tests.support.mirror import CHECKOUT

KINDS = "pods,services,persistentvolumeclaims,configmaps,secrets,serviceaccounts"
SMALL = {"infra": "k8s", "cpus": 0.01, "memory": 0.01}


def documented(kind):
    blocks = re.findall(r"(?s)```yaml\n(.*?)```", (CHECKOUT / "docs/guides/kubernetes.md").read_text())
    (found,) = (block for block in map(yaml.safe_load, blocks) if block.get("kind") == kind)
    return found


def resources(image=PLAIN, **keys):
    return SMALL | {"image_id": f"docker:{image}"} | keys


class Namespace:
    """Called with words, it runs kubectl there as the administrator."""

    def __init__(self, folder):
        assert "KUBECONFIG" in os.environ, "Run these through `make test-kubernetes`."
        self.name, self._folder = f"muster-test-{uuid.uuid4().hex[:8]}", folder
        self._administrator = dict(os.environ)
        self._outside = []  # what this has made that belongs to no namespace
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "user"}}
        self("create", "namespace", self.name)
        self.make(account, documented("Role"), self._binding("Role", "muster"))
        self("wait", "--for=create", "serviceaccount/default", "configmap/kube-root-ca.crt")
        (cluster,) = json.loads(self("config", "view", "--minify", "--flatten", "-ojson"))["clusters"]
        self.token = self("create", "token", "user", "--duration=2h").strip()
        self.config = {
            "clusters": [{"name": "test", "cluster": cluster["cluster"]}],
            "users": [{"name": "user", "user": {"token": self.token}}],
            "contexts": [{"name": "Team/GPUs", "context": {"cluster": "test", "user": "user", "namespace": self.name}}],
            "current-context": "Team/GPUs",
        }
        self.kubeconfig = folder / f"{self.name}.yaml"
        self.kubeconfig.write_text(yaml.safe_dump(self.config))

    def __call__(self, *words, stdin=None):
        command = [TOOLS / "conda/bin/kubectl", f"--cache-dir={self._folder}/kubectl", "-n", self.name, *words]
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=300, env=self._administrator
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def close(self):
        self("delete", "pods", "--all", "--now", "--wait=false")
        self("delete", "--wait=false", f"namespace/{self.name}", *self._outside)

    def make(self, *objects):
        self("create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def find(self, kinds):
        return json.loads(self("get", kinds, "-ojson"))["items"]

    def contents(self):
        return sorted(f"{each['kind']}/{each['metadata']['name']}" for each in self.find(KINDS))

    def pods(self):
        """By the name that peers know."""
        return {pod["spec"].get("hostname", pod["metadata"]["name"]): pod for pod in self.find("pods")}

    def pod(self, host):
        return self.pods()[host]["metadata"]["name"]

    def uids(self):
        return {each["metadata"]["name"]: each["metadata"]["uid"] for each in self.find(KINDS)}

    def evict(self, host):
        name = self.pod(host)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self(
            "create", "--raw", f"/api/v1/namespaces/{self.name}/pods/{name}/eviction", "-f-", stdin=json.dumps(eviction)
        )

    def restrict(self):
        self("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")

    def set_quota(self, hard):
        self("create", "quota", "team", f"--hard={hard}")
        eventually(lambda: self("get", "quota", "team", "-ojsonpath={.status.used}"))

    def allow_viewing(self):
        """Adds the manual's optional ClusterRole."""
        self.make(
            documented("ClusterRole") | {"metadata": {"name": self.name}}, self._binding("ClusterRole", self.name)
        )
        self._outside += [f"clusterrole/{self.name}", f"clusterrolebinding/{self.name}"]

    def provide_volumes(self, count=1):
        """Makes volumes by hand, in the storage class that has the namespace's name. Returns a volume's `config`."""
        made = []
        for name in (f"{self.name}-{uuid.uuid4().hex[:6]}" for _ in range(count)):
            spec = {
                "storageClassName": self.name,
                "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
                "capacity": {"storage": "10Gi"},
                "hostPath": {"path": f"/var/lib/{name}", "type": "DirectoryOrCreate"},
            }
            made.append({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
            self._outside.append(f"persistentvolume/{name}")
        self.make(*made)
        return {"storage_class_name": self.name}

    def make_claim(self, name, **labels):
        spec = {"accessModes": ["ReadWriteMany"], "storageClassName": self.name}
        spec |= {"resources": {"requests": {"storage": "1Gi"}}}
        self.provide_volumes()
        metadata = {"name": name, "labels": labels}
        self.make({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})

    def _binding(self, kind, name):
        return {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": f"{kind}Binding",
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": "user", "namespace": self.name}],
        }


@contextlib.contextmanager
def namespace_for(lab):
    with contextlib.closing(Namespace(lab.root)) as namespace:
        lab.env["KUBECONFIG"] = str(namespace.kubeconfig)
        yield namespace

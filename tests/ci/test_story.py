"""A team's whole story, on emulated AWS with state in S3. The jobs share nothing but the bucket and the passphrase."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.github.hub import GitHub
from tests.support.lab import eventually

pytestmark = pytest.mark.slow

TAMPERED = {
    ("pool.node[0]", "terminated"),
    ("pool.node[1]", "stopped"),
    ("pool.node[2]", "resized"),
    ("pool.node[3]", "retagged"),
    ("pool.firewall", "rule_added"),
    ("pool.firewall", "rule_removed"),
    ("pool.network", "route_gone"),
    ("pool.bucket[inputs]", "bucket_gone"),
    ("spot.node[0]", "preempted"),
    ("serve.node[0]", "file_changed"),
    ("serve.node[0]", "mount_lost"),
    ("serve.node[1]", "not_ready"),
    ("serve.run", "job_died"),
}


def specs(proxy_command, greeting):
    def spec(resources=(), network=(), **keys):
        resources = {"infra": "aws/us-east-1", "instance_type": "m6i.large", **dict(resources)}
        network = {"ssh_proxy_command": proxy_command, **dict(network)}
        return yaml.safe_dump({"resources": resources, "network": network, **keys})

    inputs = {"/in": {"name": "inputs", "source": "src", "mode": "COPY", "persistent": False}}
    return {
        "clusters/pool.yaml": spec(
            {"ports": 8080, "labels": {"team": "ml"}}, {"create": True}, num_nodes=4, file_mounts=inputs
        ),
        "clusters/spot.yaml": spec({"use_spot": True}),
        "clusters/serve.yaml": spec(
            num_nodes=2,
            workdir="src",
            detach=True,
            ready=[{"command": "test ! -e /tmp/broken", "interval": "10ms"}],
            file_mounts={"/out": {"name": "outputs", "persistent": False}},
            run=f"echo {greeting} > greeting; echo $$ > ~/pid; exec sleep 999",
        ),
    }


def tamper_with_the_cloud(aws, machine_of):
    ec2, s3 = aws.client("ec2"), aws.client("s3")
    pool = [machine_of("pool", rank) for rank in range(4)]
    ec2.terminate_instances(InstanceIds=[pool[0].id, machine_of("spot", 0).id])
    ec2.stop_instances(InstanceIds=[pool[1].id, pool[2].id])
    ec2.modify_instance_attribute(InstanceId=pool[2].id, InstanceType={"Value": "m6i.4xlarge"})
    ec2.start_instances(InstanceIds=[pool[2].id])
    ec2.create_tags(Resources=[pool[3].id], Tags=[{"Key": "team", "Value": "x"}, {"Key": "theirs", "Value": "kept"}])
    rule = {"GroupId": pool[3].security_groups[0].id, "IpProtocol": "tcp", "CidrIp": "0.0.0.0/0"}
    ec2.authorize_security_group_ingress(FromPort=6379, ToPort=6379, **rule)
    ec2.revoke_security_group_ingress(FromPort=8080, ToPort=8080, **rule)
    (table,) = ec2.describe_route_tables(Filters=[{"Name": "tag:muster:cluster", "Values": ["pool"]}])["RouteTables"]
    ec2.delete_route(RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0")
    s3.delete_object(Bucket="inputs", Key="app.py")
    s3.delete_bucket(Bucket="inputs")
    tags = [{"Key": tag["key"], "Value": tag["value"]} for tag in pool[3].get_tags() if tag["key"].startswith("muster")]
    copy = {"ImageId": "ami-00000000000000003", "InstanceType": "g5.xlarge", "MinCount": 1, "MaxCount": 1}
    launched = ec2.run_instances(TagSpecifications=[{"ResourceType": "instance", "Tags": tags}], **copy)
    return launched["Instances"][0]["InstanceId"]


def test_review_apply_drift_repair_and_delete(lab, aws):
    aws.client("s3").create_bucket(Bucket="team-state")
    began, sealed = aws.inventory(), {"MUSTER_PASSPHRASE": "known to apply and drift, and not to plan"}
    with GitHub(lab, {"muster.toml": 'state = "s3://team-state/ml"', "src/app.py": "print()"}) as hub:

        def by_hand(*words, **options):
            clone, env = hub.checkout()
            return lab.run(*words, cwd=clone, env=env | sealed, **options)

        def nodes(name):
            return json.loads(by_hand("status", name, "--format", "json").out)["clusters"][0]["nodes"]

        def machine_of(name, rank):
            wanted = nodes(name)[rank]["machine_id"]
            return next(instance for instance in aws.alive() if instance.id == wanted)

        def drift(code):
            job = hub.run("drift", inputs={"paths": "clusters"}, env=sealed, code=code)
            return json.loads(Path(job.outputs["report"]).read_text())

        by_hand("state", "init")
        pr = hub.open_pull(specs(aws.proxy_command, "first"))
        hub.run("plan", pr)
        hub.push(pr, specs(aws.proxy_command, "second"))
        hub.run("plan", pr)
        (comment,) = hub.comments(pr)
        assert "echo second" in comment and "echo first" not in comment and aws.alive() == []

        merged = hub.merge(pr)
        hub.run("apply", env=sealed)
        assert len(aws.alive()) == 7 and merged[:10] in by_hand("status").out
        assert drift(code=0)["findings"] == []

        stray = tamper_with_the_cloud(aws, machine_of)
        by_hand("exec", "serve", "--rank", "1", "--", "touch", "/tmp/broken")
        harm = "echo > app.py; fusermount3 -u /out; kill $(cat ~/pid); until ! kill -0 $(cat ~/pid); do sleep 0.1; done"
        recorded = "until [[ -e $(echo ~/.muster/*/*/steps/$(cat ~/.muster/*/*/last-run))/exit ]]; do sleep 0.1; done"
        by_hand("exec", "serve", "--rank", "0", "--", "bash", "-c", f"{harm}; {recorded}")
        writes = len([call for call in aws.calls if call.action in ("PUT", "DELETE")])
        findings = drift(code=None)["findings"]
        assert {(f["address"], f["kind"]) for f in findings} == TAMPERED | {(f"pool.stray[{stray}]", "stray")}
        assert [f["hourly_cost"] for f in findings if f["kind"] == "stray"] == [1.006]
        assert len([call for call in aws.calls if call.action in ("PUT", "DELETE")]) == writes

        survivors = {node["machine_id"] for node in nodes("pool")[1:] + nodes("serve")}
        # app.py changed while a job ran, so it may be that job's work.
        by_hand("apply", "clusters", "--refresh", "-y", "--allow-destroy", "--allow-overwrite")
        assert drift(code=0)["findings"] == []
        assert len(aws.alive()) == 7 and survivors < {instance.id for instance in aws.alive()}
        assert "kept" in [tag["value"] for tag in machine_of("pool", 3).get_tags()]
        assert aws.client("s3").get_object(Bucket="inputs", Key="app.py")["Body"].read() == b"print()"
        eventually(
            lambda: by_hand("exec", "serve", "--", "cat", "greeting").by_rank() == {0: ["second"], 1: ["second"]}
        )

        pr = hub.open_pull(dict.fromkeys(specs("", "")))
        hub.run("plan", pr)
        hub.merge(pr)
        hub.run("apply", env=sealed)
    assert aws.inventory() == began

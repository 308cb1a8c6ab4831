name: train
num_nodes: 2
resources:
  infra: aws/us-east-1
  cpus: 4+
  memory: 16GB+
  disk_size: 200
  disk_tier: high
  max_hourly_cost: 9.5
  image_id: docker:ubuntu:24.04
  ports: [8080, 9000-9010]
  labels: {team: vision}
  autostop: {idle_minutes: 10, down: false, wait_for: jobs}
  ordered: [{accelerators: {T4: 1}}, {accelerators: "24GB+:1", use_spot: false}]
workdir: data
file_mounts:
  /code/a.py: data/a.py
  /in: s3://some-data/part
  /out: {name: some-results, source: [data], mode: MOUNT, persistent: false}
envs: {A: 1, MUSTER_CONNECT_TIMEOUT: 30}
secrets: {TOKEN: null}
service:
  ports: 8080
  readiness_probe: {path: /health, initial_delay_seconds: 60, post_data: {n: 1}, headers: {Key: $TOKEN}}
config: {docker: {run_options: [--ipc=host]}}
ready: [{tcp: 22, timeout: 60, interval: 1s}, {http: "http://localhost:8080/"}]
watch: {setup: ["*.py"]}
network: {ssh_from: [203.0.113.0/24], ssh_user: me}
setup: pip install x
run: python a.py

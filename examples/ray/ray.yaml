# yaml-language-server: $schema=../../schemas/ray.schema.json
# muster apply ray.yaml --cloud local, then: muster exec ray --ranks 0 -- python squares.py
cluster_name: ray
provider: {type: aws, region: us-east-1}
auth_mode: token
max_workers: 2
head_node_type: head
available_node_types:
  head:
    node_config: {InstanceType: m6i.large}
    resources: {CPU: 0}  # so that tasks go to the workers
  cpu:
    node_config: {InstanceType: c6i.xlarge}
    resources: {CPU: 1}
    min_workers: 2
    max_workers: 2
file_mounts: {~/squares.py: squares.py}
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --node-ip-address="$MUSTER_HEAD_IP"
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
watch: {setup: [], run: []}  # an edit to squares.py is sent, and restarts nothing

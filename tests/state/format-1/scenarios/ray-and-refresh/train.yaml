cluster_name: train
max_workers: 2
provider: {type: aws, region: us-east-1, availability_zone: us-east-1a}
head_node_type: head
available_node_types:
  head:
    node_config: {InstanceType: m6i.large}
    resources: {}
  worker:
    node_config: {InstanceType: m6i.large}
    resources: {}
    min_workers: 1
file_mounts: {~/sky_workdir: .}
initialization_commands: [prepare]
setup_commands: [install]
head_start_ray_commands: [ray start --head]
worker_start_ray_commands: [ray start]

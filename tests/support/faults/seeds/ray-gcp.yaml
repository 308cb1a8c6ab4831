cluster_name: train
provider: {type: gcp, region: us-central1, availability_zone: us-central1-a, project_id: some-project}
max_workers: 1
head_node_type: head
available_node_types:
  head:
    node_config:
      machineType: n1-standard-8
      disks: [{boot: true, autoDelete: true, type: PERSISTENT, initializeParams: {diskSizeGb: 50}}]
      labels: {team: vision}
  gpu:
    node_config:
      machineType: n1-standard-8
      guestAccelerators: [{acceleratorType: nvidia-tesla-t4, acceleratorCount: 1}]
      metadata: {items: [{key: install-nvidia-driver, value: "True"}]}
      scheduling: [{preemptible: true}]
    resources: {GPU: 1}
    min_workers: 1

num_nodes: 2
resources: {cloud: aws, region: us-east-1, zone: us-east-1a, instance_type: m6i.large}
workdir: .
envs: {EPOCHS: 3}
setup: install
run: train

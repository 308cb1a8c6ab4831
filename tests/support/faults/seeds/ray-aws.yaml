cluster_name: train
provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a,us-east-1b
  security_group:
    GroupName: shared
    IpPermissions: [{FromPort: 443, ToPort: 443, IpProtocol: TCP, IpRanges: [{CidrIp: 203.0.113.0/24}]}]
auth: {ssh_user: ubuntu}
auth_mode: token
max_workers: 2
docker: {image: rayproject/ray, container_name: ray, pull_before_run: true}
head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m6i.large
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 140, VolumeType: gp3, Iops: 4000}}]
      TagSpecifications: [{ResourceType: instance, Tags: [{Key: team, Value: vision}]}]
    resources: {CPU: 0, share: 0.5}
  cpu:
    node_config: {InstanceType: c6i.xlarge, InstanceMarketOptions: {MarketType: spot, SpotOptions: {MaxPrice: 0.5}}}
    labels: {kind: small}
    min_workers: 2
    max_workers: 2
file_mounts: {~/data: data}
rsync_exclude: ["**/.git"]
setup_commands: [pip install ray]

"""AWS's heavy half. It loads without the `aws` extra, so that it can say how to install it."""

from muster.stacks.errors import require_extra
from muster.stacks.provider import Backend


def open_provisioner() -> Backend:
    require_extra("aws", "boto3", "pulumi_aws")
    from muster.stacks.aws.ec2_backend import AwsBackend

    return AwsBackend()

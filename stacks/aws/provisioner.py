"""Opens the AWS provisioner. This loads without the `aws` extra, so that it can say how to install it."""

from muster.stacks.errors import require_extra
from muster.stacks.provider import Provisioner


def open_provisioner() -> Provisioner:
    require_extra("aws", "boto3", "pulumi_aws")
    from muster.stacks.aws.ec2_backend import AwsProvisioner

    return AwsProvisioner()

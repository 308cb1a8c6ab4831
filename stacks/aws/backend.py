"""AWS's heavy half. It loads without the `aws` extra, so that it can say how to install it."""

from muster.stacks.backend import Backend, require_extra


def open_backend() -> Backend:
    require_extra("aws", "boto3", "pulumi_aws")
    from muster.stacks.aws.ec2_backend import AwsBackend

    return AwsBackend()

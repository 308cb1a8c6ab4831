"""What a cloud is: the protocol, the Pulumi driver, the toolchain and one folder per cloud."""

"""The least that Compute Engine needs in order to make a machine."""

IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
VM = {
    "name": "vm",
    "machineType": "zones/us-central1-b/machineTypes/n2-standard-4",
    "disks": [{"boot": True, "autoDelete": True, "initializeParams": {"sourceImage": IMAGE}}],
    "networkInterfaces": [{"accessConfigs": [{}]}],
}

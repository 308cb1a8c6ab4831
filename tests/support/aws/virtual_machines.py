"""A machine that really boots for each emulated instance, with the instance's key, user data and disk size."""

import base64
import contextlib
from urllib.parse import urlsplit

from tests.support.aws.machines import Machines
from tests.support.gateway import relay
from tests.support.vm import VirtualMachine
from tests.support.vm_image import STORAGE_PORT


def disk_size(instance):
    (disk,) = instance.block_device_mapping.values()
    return instance.ec2_backend.get_volume(disk.volume_id).size


class VirtualMachines(Machines):
    def __init__(self, folder, instances, s3_endpoint):
        super().__init__(folder, instances, s3_endpoint)
        self.servers = {STORAGE_PORT: urlsplit(s3_endpoint).port}
        self.guests = {}

    def follow(self, instance):
        if guest := self.guests.get(instance.id):
            guest.stop()

    def halted(self, instance):
        return instance.id in self.guests and self.guests[instance.id].has_powered_off

    def console(self, instance):
        return self.guests[instance.id].console if instance.id in self.guests else ""

    def close(self):
        for guest in self.guests.values():
            guest.stop()

    def _connect(self, address, client):
        for instance in self._instances():
            if instance.state == "running" and address == instance.public_ip:
                guest = self._booted(instance)
                with contextlib.suppress(OSError):  # it may have powered off
                    relay(client, guest.endpoint)

    def _booted(self, instance):
        with self._booting:
            if instance.id not in self.guests:
                key = instance.ec2_backend.key_pairs[instance.key_name].material_public.decode()
                user_data = base64.b64decode(str(instance.user_data or "")).decode()
                self.guests[instance.id] = VirtualMachine(self.folder / instance.id, user_data, [key], self.servers)
            guest = self.guests[instance.id]
            if not (guest.is_running or guest.has_powered_off):
                guest.start(disk_size(instance))
            return guest

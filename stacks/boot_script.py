"""The script that powers off a machine which muster never configures, as when the apply that made it is killed.

It runs at each boot, and ends for good once the node is configured. From then on the node's own timer decides, so
the limit that a machine was created with can never be a stale one.
"""

from muster.stacks.machines import Blueprint

# The agent touches the file while an apply holds the node, and writes to it when it has configured the node.
# Looking in the homes as well covers a login that came before this script.
_WATCH = """\
file=/var/lib/muster/{lineage}
mkdir -p /var/lib/muster && touch $file && chmod 666 $file || exit 1
until [ -s $file ] || ls /home/*/.muster/{lineage}/*/env >>$file 2>/dev/null; do
    [ -z "$(find $file -mmin +{minutes})" ] || {{ {power_off}; }}
    sleep 10
done
"""
_BOOTHOOK = """\
#cloud-boothook
#!/bin/sh
cat >/run/muster-unconfigured <<'END'
{script}END
systemd-run --no-block --unit=muster-unconfigured /bin/sh /run/muster-unconfigured
"""


def boot_script(blueprint: Blueprint, power_off: str) -> str:
    """Returns the script, which runs until the node is configured. Empty for a cluster without autostop."""
    if not blueprint.unconfigured_minutes:
        return ""
    return _WATCH.format(lineage=blueprint.cluster.lineage, minutes=blueprint.unconfigured_minutes, power_off=power_off)


def user_data(blueprint: Blueprint) -> str | None:
    """Returns the script as cloud-init takes it. Only Ray's files bring user data, and they have no autostop."""
    script = boot_script(blueprint, "poweroff")
    return _BOOTHOOK.format(script=script) if script else None

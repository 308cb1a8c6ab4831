"""A made-up credential for user data, metadata and proxy commands."""

MARKER = "marker0123456789marker0123456789ab"


def needing_token(proxy_command):
    """Returns a proxy command that holds the marker, and works only if it gets all of it."""
    check = f"""'test "${{#TUNNEL_TOKEN}}" = {len(MARKER)} && exec "$@"'"""
    return f"env TUNNEL_TOKEN={MARKER} sh -c {check} sh {proxy_command}"


def files_with_marker(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert any(file.name == "state.json" for file in files)
    return [file for file in files if MARKER.encode() in file.read_bytes()]

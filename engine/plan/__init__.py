"""From a spec, stored state and local files to a plan."""

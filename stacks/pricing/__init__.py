"""Price tables, offers, and the catalog of a cloud that has prices."""

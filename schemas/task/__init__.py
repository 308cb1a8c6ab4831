"""The native dialect: SkyPilot's task format, plus muster's own keys."""

"""Settings, config files and presets."""

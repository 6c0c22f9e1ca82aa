"""Reading and checking the settings that trainer/settings.py declares."""

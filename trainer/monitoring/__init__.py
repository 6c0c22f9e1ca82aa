"""Each step's metrics, and everywhere that they are shown."""

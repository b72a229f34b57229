"""The queries behind metrics, health checks and the doctor."""

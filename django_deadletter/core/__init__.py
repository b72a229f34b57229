"""Settings, timings, plain records and text: what every other part uses."""

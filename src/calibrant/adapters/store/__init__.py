"""Production's predictions and labels, the monitor's checks, and the alerts, in one database."""

"""Move services aside, and bring them back."""

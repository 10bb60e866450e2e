"""Why a run failed, from what it printed and what is known of it."""

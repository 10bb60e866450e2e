"""Take memory back: by rule, or as a person has agreed."""

"""Talk to the managers of services. All of this blocks, so it runs in an errand: a short-lived child of the daemon."""

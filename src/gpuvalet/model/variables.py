"""The environment variables that a job is given, to know itself by and to be known by."""

JOB_ID = "GPUVALET_JOB_ID"
JOB_MARKER = "GPUVALET_JOB_MARKER"
JOB_LABEL = "gpuvalet.job"  # on its container

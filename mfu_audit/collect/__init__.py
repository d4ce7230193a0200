"""Code that runs inside the training job. It imports only the standard library and the job's torch."""

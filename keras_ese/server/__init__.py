"""A local server that implements TF Serving's gRPC and REST APIs."""
